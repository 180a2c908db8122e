"""The colours of a decoded video frame as sRGB. Light is linear, (3, N), and 1 at diffuse white.

FFmpeg's scaler applies the Y'CbCr matrix and the range. Its own HDR conversion either clips all highlights or shows
white as grey, and takes seconds to set up for each file.
"""

from functools import cache
from typing import Any

import numpy as np

# Code points of ITU-T H.273, which FFmpeg keeps
BT709, BT601, BT2020, DISPLAY_P3 = 1, 6, 9, 12
SRGB, PQ, HLG = 13, 16, 18
_UNTAGGED = (2, 3)
READABLE_MATRICES = (*range(8), BT2020)  # the scaler lacks YCgCo, constant luminance and ICtCp

_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # BT.2408's reference white, and the display on which 75% HLG gives it
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_SRGB_PRIMARIES = {
    BT2020: [[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]],
    DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]],
}
_KNEE = 0.6
_TOP = 2**16 - 1
_SCALER_WHITE = 255 * 2**8  # not _TOP: the scaler widens 8-bit white by a shift
_ROWS_AT_ONCE = 16  # their intermediate results stay in the processor's cache


def usual_matrix(width: int, height: int) -> int:
    """What players assume for a video without tags."""
    return BT709 if width >= 1280 or height > 576 else BT601


def to_srgb(frame: Any, width: int, height: int) -> np.ndarray:
    """(height, width, 3) uint8. The frame is resized first, so that the cost follows the size asked for."""
    from av.video.reformatter import Interpolation

    # Without the last two, 8-bit results are up to two levels too dark.
    flags = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    transfer, primaries = frame.color_trc, frame.color_primaries
    if transfer in (PQ, HLG) and primaries in _UNTAGGED:
        primaries = BT2020
    if frame.colorspace in _UNTAGGED:
        frame.colorspace = BT2020 if primaries == BT2020 else usual_matrix(frame.width, frame.height)
    if transfer not in (PQ, HLG) and primaries not in _TO_SRGB_PRIMARIES:
        return frame.to_ndarray(format="rgb24", width=width, height=height, interpolation=flags)

    signal = frame.to_ndarray(format="gbrp16le", width=width, height=height, interpolation=flags)  # R, G, B in order
    matrix = np.array(_TO_SRGB_PRIMARIES.get(primaries, np.eye(3)), np.float32)
    to_light, to_byte = _tables(transfer)
    pixels = np.empty((height, width, 3), np.uint8)
    for top in range(0, height, _ROWS_AT_ONCE):
        rows = slice(top, top + _ROWS_AT_ONCE)
        light = to_light.take(signal[rows].reshape(-1, 3).T)
        if transfer == HLG:  # BT.2100's OOTF: display light = peak Y^(gamma - 1) scene light, with gamma = 1.2
            light *= _HLG_PEAK_NITS / _WHITE_NITS * np.einsum("j,jn->n", _BT2020_LUMINANCE, light) ** 0.2
        light = np.einsum("ij,jn->in", matrix, light)  # BLAS would start threads, at a loss for three rows
        if transfer in (PQ, HLG):
            light *= _roll_off(light.max(0))
        pixels[rows] = to_byte.take((_TOP * light.clip(0, 1) + 0.5).astype(np.uint16)).T.reshape(-1, width, 3)
    return pixels


def _roll_off(brightest: np.ndarray) -> np.ndarray:
    """One gain for the three channels, which keeps the hue.

    Above the knee k, x becomes k + (1 - k) e / (1 - k + e) with e = x - k: it starts with slope 1 and tends to 1.
    """
    excess = np.maximum(brightest - _KNEE, 0)
    return (_KNEE + (1 - _KNEE) * excess / (1 - _KNEE + excess)) / (_KNEE + excess)


@cache
def _tables(transfer: int) -> tuple[np.ndarray, np.ndarray]:
    """For each 16-bit value: the light of that signal, and the byte of that light."""
    signal, light = (np.arange(_TOP + 1) / _SCALER_WHITE).clip(max=1), np.linspace(0, 1, _TOP + 1)
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    if transfer == HLG:  # BT.2100's inverse OETF
        decoded = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    elif transfer == PQ:  # BT.2100's EOTF
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        decoded = nits / _WHITE_NITS
    elif transfer == SRGB:
        decoded = np.interp(signal, encoded, light)
    else:  # BT.1886 there and back, so that greys keep their values, as in all other SDR video
        decoded, encoded = signal**2.4, light ** (1 / 2.4)
    return decoded.astype(np.float32), np.rint(255 * encoded).astype(np.uint8)
