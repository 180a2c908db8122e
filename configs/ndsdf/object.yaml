# An object or a tabletop from photos alone, within about 10 minutes on two CPU cores.
steps: 6000
optimizer: {kind: lazy_adamw}
eval_every: 3000
data: {mode: object}
# Without priors, the photos count in full throughout and the regularisers alone keep surfaces smooth.
loss: {color: 1, eikonal: 0.03, smoothness: 0.01}
mesh:
  cell_size: auto
  resolution: 384  # without depth to fuse
