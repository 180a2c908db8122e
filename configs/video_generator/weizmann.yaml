# Captioned actions, on two CPU cores. Set decoder to a run of video_decoder.py.
steps: 2500
data: {phases: 2}
