# A room, an object or a façade within about 10 minutes on two CPU cores.
batch_size: 16
rays_per_image: 128
optimizer: {kind: lazy_adamw, cooldown_fraction: 0.1}
loss: {eikonal: 0.05, normal: 0.05}  # a fused start has its thin parts, so it can bear stronger regularisers
sampler: {min_weight: 0.001}
eval_every: 1500
data:
  side: 1500
  stereo: {megapixels: 40, neighbours: 10}
  fusion: {max_cells: 1000000}
mesh:
  cell_size: auto
  resolution: 384  # without depth to fuse
