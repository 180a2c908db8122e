"""Arrays in NumPy's format, of which the header is checked before any memory is taken."""

import math
import threading
from typing import IO

import numpy as np

from toolkit.images.files import MAX_PIXELS

# NumPy parses headers with the ast module, which in Python 3.11 fails now and then if two threads use it.
_ONE_READER = threading.Lock()


def read_array(file: IO[bytes], most_values: int = MAX_PIXELS) -> np.ndarray:
    """Raises a `ValueError` that gives the cause."""
    with _ONE_READER:
        if file.read(1) == b"\x80":
            raise ValueError("it is a pickle, which could run code and is never loaded")
        file.seek(0)
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects, which could run code and are never loaded")
        if dtype.kind not in "biuf":
            raise ValueError(f"its type is {dtype}")
        if math.prod(shape) > most_values:
            raise ValueError(f"its shape {shape} is over the limit of {most_values:,} values")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
