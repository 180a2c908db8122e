# An object or a tabletop from photos alone, within about 10 minutes on two CPU cores.
steps: 6000
optimizer: {kind: lazy_adamw}
eval_every: 3000
data:
  mode: object
  fusion: {max_cells: 600000}
# The photos count in full throughout, and the regularisers keep surfaces smooth where stereo finds nothing.
loss: {color: 1, eikonal: 0.03, smoothness: 0.01}
mesh:
  cell_size: auto
  resolution: 384  # without depth to fuse
