# A room within about 2 minutes on two CPU cores.
steps: 1500
optimizer: {kind: lazy_adamw, cooldown_fraction: 0.1}
eval_every: null
preview_downscale: 2
mesh:
  resolution: 192
