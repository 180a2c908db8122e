# Captioned actions, on two CPU cores. Set decoder to a run of video_decoder.py.
steps: 3000
data: {phases: 2}
