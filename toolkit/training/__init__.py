"""Settings, runs, checkpoints and the parts of a step. `toolkit` itself exports the public names."""

from toolkit.training.files import written_atomically
from toolkit.training.reading import read_text

__all__ = ["read_text", "written_atomically"]
