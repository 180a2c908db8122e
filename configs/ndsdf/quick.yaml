# A room within about 2 minutes on two CPU cores.
steps: 1500
cooldown: 0.1
optimizer: lazy_adamw
preview_every: null
preview_downscale: 2
mesh:
  resolution: 192
