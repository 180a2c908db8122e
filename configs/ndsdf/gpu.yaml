# A full-size room on one GPU. A step's time goes into launching kernels, so it takes few steps of many rays.
steps: 1000
batch_size: 16
rays_per_image: 2048
optimizer: {cooldown_fraction: 0.1}
loss: {eikonal: 0.05, normal: 0.05}  # a fused start has its thin parts, so it can bear stronger regularisers
eval_every: null
data:
  side: 1500
  stereo: {megapixels: 64, neighbours: 10}
  fusion: {max_cells: 3000000}
grid: {levels: 12, finest: 1024, log2_rows: 19}
density: {final_beta: 0.002}
sampler:
  cached: {queries: 64, samples: 32, resolution: 128}
mesh:
  cell_size: auto
  resolution: 512  # without depth to fuse
