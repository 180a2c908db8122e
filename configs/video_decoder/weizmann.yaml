# Captioned actions at 32 pixels, on two CPU cores. Set vae to a run of frame_vae.py.
steps: 9000
clip: {fps: 12.5}
data: {phases: 2}
condition: {kind: captions, tokens: 12}
augment: {reverse: 0.5, shift: 0.5, mix: 0.5}
eval_every: 1000
