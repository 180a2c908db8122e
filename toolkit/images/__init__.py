"""Reading and writing images, and figures."""

from toolkit.images.figures import false_color, save_panels
from toolkit.images.files import read_integer_map, read_rgb

__all__ = ["false_color", "read_integer_map", "read_rgb", "save_panels"]
