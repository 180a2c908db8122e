"""Settings, runs, checkpoints and the parts of a step. `toolkit` itself exports the public names."""

from toolkit.training.files import read_text, written_atomically

__all__ = ["read_text", "written_atomically"]
