# A room, an object or a façade in about a minute on two CPU cores.
steps: 650
batch_size: 12
optimizer: {kind: lazy_adamw, cooldown_fraction: 0.1}
loss: {eikonal: 0.05, normal: 0.05}  # a fused start has its thin parts, so it can bear stronger regularisers
sampler: {min_weight: 0.001}
background: {samples: 6}
eval_every: null
preview_downscale: 4
data:
  fusion: {max_cells: 600000}
mesh:
  cell_size: auto
  resolution: 192  # without depth to fuse
