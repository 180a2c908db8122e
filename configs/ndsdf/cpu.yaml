# A room within about 10 minutes on two CPU cores.
steps: 10000
preview_every: 2500
mesh:
  resolution: 384
