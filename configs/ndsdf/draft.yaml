# A first look at a room, an object or a façade, in about half a minute on two CPU cores.
steps: 100
optimizer: {kind: lazy_adamw, cooldown_fraction: 0.1}
loss: {eikonal: 0.05, normal: 0.05}  # a fused start has its thin parts, so it can bear stronger regularisers
sampler: {min_weight: 0.001}
eval_every: null
preview_downscale: 4
data:
  side: 640
  stereo: {megapixels: 4, neighbours: 5, gaps: false}
  fusion: {max_cells: 150000}
mesh:
  cell_size: auto
  resolution: 128  # without depth to fuse
run: {trackers: []}
