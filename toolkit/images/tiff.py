"""The bands that a TIFF file declares, also where Pillow cannot decode them."""

import io
import struct
from pathlib import Path
from typing import NamedTuple

from PIL import TiffImagePlugin as tiff

_COLOR_BANDS = {2: 3, 5: 4, 6: 3, 8: 3}  # by PhotometricInterpretation: RGB, CMYK, YCbCr and Lab
_ALPHAS = (1, 2)  # of ExtraSamples


class Bands(NamedTuple):
    total: int
    unread: int
    """Those that are neither colour nor alpha."""
    bits: int
    planar: bool
    compressed: bool

    def __str__(self) -> str:
        return f"{self.total} bands of {self.bits} bits ({'planar' if self.planar else 'interleaved'})"

    @property
    def ordinary(self) -> bool:
        """Whether a failure to decode must have another cause than the bands."""
        return self.total == 1 or not (self.unread or self.planar or self.bits > 8)

    @property
    def scrambled(self) -> bool:
        """Pillow takes each byte of such planes for a pixel."""
        return self.total > 1 and self.planar and self.bits > 8 and not self.compressed


def read_bands(path: Path, content: bytes | None = None) -> Bands | None:
    """Of the first page; None for a file that is no TIFF, or is broken."""
    try:
        with path.open("rb") if content is None else io.BytesIO(content) as file:
            header = file.read(16)
            tags = tiff.ImageFileDirectory_v2(header if header[2:3] == b"+" else header[:8])  # BigTIFF's is longer
            file.seek(tags.next)
            tags.load(file)
        total, bits = tags[tiff.SAMPLESPERPIXEL], max(tags[tiff.BITSPERSAMPLE])
        colors = _COLOR_BANDS.get(tags.get(tiff.PHOTOMETRIC_INTERPRETATION, 1), 1)
        unread = total - colors - sum(kind in _ALPHAS for kind in tags.get(tiff.EXTRASAMPLES, ()))
    except (OSError, SyntaxError, ValueError, KeyError, TypeError, struct.error):
        return None
    return Bands(total, unread, bits, tags.get(tiff.PLANAR_CONFIGURATION) == 2, tags.get(tiff.COMPRESSION, 1) != 1)
