# A room in about 10 minutes on two CPU cores.
steps: 9000
preview_every: 3000
mesh:
  resolution: 384
