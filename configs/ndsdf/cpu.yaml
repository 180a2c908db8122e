# A room, an object or a façade within about 10 minutes on two CPU cores.
steps: 5000
batch_size: 16
optimizer: {kind: lazy_adamw, cooldown_fraction: 0.1}
sampler: {min_weight: 0.001}
eval_every: 2500
data:
  stereo: {megapixels: 40, neighbours: 10}
  fusion: {max_cells: 1000000}
mesh:
  cell_size: auto
  resolution: 384  # without depth to fuse
