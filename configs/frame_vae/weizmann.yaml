# People at 32 pixels, on two CPU cores.
steps: 1500
clip: {fps: 12.5}
data: {phases: 2}
