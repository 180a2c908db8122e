# A room within about 10 minutes on two CPU cores.
steps: 7000
optimizer: {kind: lazy_adamw, cooldown_fraction: 0.1}
eval_every: 2500
mesh:
  resolution: 384
