"""Videos whose samples come from the standards' formulas, with no conversion by FFmpeg. Colours are (N, 3)."""

import av
import numpy as np

COLORS = np.array([[200, 40, 40], [40, 180, 70], [50, 60, 200], [190, 150, 120], [128, 128, 128], [20, 20, 20]])
BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)  # the luma weights of red and blue
CHROMATICITIES = {
    1: [(0.64, 0.33), (0.3, 0.6), (0.15, 0.06)],
    9: [(0.708, 0.292), (0.17, 0.797), (0.131, 0.046)],
    12: [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)],
}


def srgb_light(values):
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def to_primaries(light, code):
    def to_xyz(points):
        columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in [*points, (0.3127, 0.329)]]).T
        return columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])

    return np.linalg.solve(to_xyz(CHROMATICITIES[code]), to_xyz(CHROMATICITIES[1]) @ light.T).T


def hlg(nits):
    scene = nits / 1000 * (nits / 1000 @ [0.2627, 0.678, 0.0593])[:, None] ** (-1 / 6)
    upper = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


def pq(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 + 32 * 2413 * power) / (4096 + 32 * 2392 * power)) ** (2523 / 32)


def to_ycbcr(signal, weights):
    red, blue = weights
    luma = signal @ [red, 1 - red - blue, blue]
    return np.stack([luma, (signal[..., 2] - luma) / (2 - 2 * blue), (signal[..., 0] - luma) / (2 - 2 * red)], -1)


def write_planes(name, ycbcr, size=(96, 16), bits=8, full=False, **tags):
    """One lossless 4:2:0 frame of (width, height) with a vertical bar of each colour."""
    step = 2 ** (bits - 8)
    codes = (
        ycbcr * (2**bits - 1) + [0, 128 * step, 128 * step]
        if full
        else (ycbcr * [219, 224, 224] + [16, 128, 128]) * step
    )
    frame = av.VideoFrame(*size, "yuv420p" if bits == 8 else f"yuv420p{bits}le")
    for plane, values in zip(frame.planes, codes.round().T, strict=True):
        samples = np.frombuffer(plane, "u1" if bits == 8 else "<u2").reshape(plane.height, -1)
        samples[:, : plane.width] = values.repeat(plane.width // len(values))
    with av.open(name, "w") as container:
        stream = container.add_stream("ffv1", 8, width=size[0], height=size[1], pix_fmt=frame.format.name)
        for key, value in (tags | {"color_range": 1 + full}).items():
            setattr(stream.codec_context, key, value)
        container.mux(stream.encode(frame) + stream.encode())
