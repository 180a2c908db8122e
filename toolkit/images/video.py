"""Video files as frames, through PyAV."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from toolkit.training.errors import InputError, import_extra
from toolkit.training.files import written_atomically

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".3gp")


def read_video(path: Path, longest_side: int | None = None) -> Iterator[np.ndarray]:
    """(H, W, 3) uint8 frames as a player shows them: upright, with square pixels. Larger ones are shrunk."""
    av = import_extra("av", "capture")
    try:
        with path.open("rb") as file, av.open(file) as container:  # FFmpeg would take a name with a colon for a URL
            if not container.streams.video:
                raise InputError(f"{path} holds no video stream. Name a video.")
            stream = container.streams.video[0]
            stream.thread_type = "AUTO"
            for frame in container.decode(stream):
                width, height = frame.width * float(stream.sample_aspect_ratio or 1), frame.height
                zoom = min((longest_side or np.inf) / max(width, height), 1)
                size = {"width": round(width * zoom), "height": round(height * zoom)}
                pixels = frame.to_ndarray(format="rgb24", interpolation="AREA", **size)
                yield np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"Cannot read the video {path}: {error.strerror}. Copy or convert it again.") from None


def write_video(path: Path, frames: Iterable[np.ndarray], rate: int = 30) -> None:
    """Write (H, W, 3) uint8 frames as H.264. An odd last row or column is cut, as players need even sides."""
    av = import_extra("av", "capture")
    frames = iter(frames)
    first = next(frames)
    height, width = (side // 2 * 2 for side in first.shape[:2])
    with written_atomically(path) as partial, partial.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("h264", rate, {"crf": "18"}, height=height, width=width, pix_fmt="yuv420p")
        for pixels in chain([first], frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels[:height, :width]), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
