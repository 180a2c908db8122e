# After reference.yaml, with run.init_from: GLOBER's fine-tuning with the coherence loss.
adversarial: {weight: 0.1, widths: [256, 256, 512, 512, 512]}
optimizer: {lr: 1e-5}
