# A start for your own photos: UPerNet on an ImageNet ResNet-18, on whole images of up to 512 pixels.
epochs: 60
eval_every: 250
model:
  kind: upernet
optimizer:
  lr: 2e-3
