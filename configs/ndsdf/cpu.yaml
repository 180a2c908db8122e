# A room within about 10 minutes on two CPU cores.
steps: 7000
cooldown: 0.1
optimizer: lazy_adamw
preview_every: 2500
mesh:
  resolution: 384
