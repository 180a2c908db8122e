# All weights, with lower rates towards the input.
epochs: 30
label_smoothing: 0.1
optimizer: {layer_decay: 0.75}
eval_every: 250
