"""Video files as frames, through PyAV."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from toolkit.common.errors import InputError, import_extra
from toolkit.common.files import written_atomically
from toolkit.images.video_colors import BT709, READABLE_MATRICES, SRGB, to_srgb, usual_matrix

T = TypeVar("T")
VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".3gp", ".mpg", ".mpeg", ".wmv"),
    *(".flv", ".ogv", ".mxf", ".y4m"),
)
_CLOCK_ERROR_SECONDS = 0.0015  # Matroska and WebM round each timestamp to a millisecond
_EVERY_FRAME = {"ignore_editlist": "1"}  # an MP4's edit list hides the frames whose time is before its start


def read_video(
    path: Path,
    longest_side: int | None = None,
    fps: float | None = None,
    shortest_side: int | None = None,
) -> Iterator[np.ndarray]:
    """(H, W, 3) uint8 frames as a player shows them: sRGB, upright, with square pixels. Larger ones are shrunk.

    With `fps` they are what is on the screen at evenly spaced times, whatever the file's own rate.
    """
    with open_video(path) as (container, stream):
        frames = container.decode(stream)
        for frame in shown_at(_with_end_times(frames, stream.guessed_rate or 25), fps) if fps else frames:
            if frame.colorspace not in READABLE_MATRICES:
                raise InputError(
                    f"Cannot read the video {path}: its colour matrix is number {frame.colorspace} of H.273. "
                    "Convert it to BT.709."
                )
            width, height = frame.width * float(stream.sample_aspect_ratio or 1), frame.height
            zoom = min((longest_side or np.inf) / max(width, height), (shortest_side or np.inf) / min(width, height), 1)
            size = {"width": round(width * zoom), "height": round(height * zoom)}
            pixels = to_srgb(frame, **size)[:: -1 if _is_mirrored(frame) else 1]
            yield np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


def read_stored_frames(path: Path, numbers: Collection[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Those frames in sRGB, with their numbers. Unlike a player, it turns none and counts every one."""
    with open_video(path, _EVERY_FRAME) as (container, stream):
        for number, frame in enumerate(islice(container.decode(stream), max(numbers) + 1)):
            if number in numbers:
                yield number, to_srgb(frame, frame.width, frame.height)


def count_stored_frames(path: Path) -> int:
    with open_video(path, _EVERY_FRAME) as (container, stream):
        return stream.frames or sum(packet.size > 0 for packet in container.demux(stream))  # Matroska states no count


@contextmanager
def open_video(path: Path, options: dict[str, str] | None = None) -> Iterator[tuple[Any, Any]]:
    """PyAV's container and its first video stream."""
    av = import_extra("av", "capture")
    # PyAV 18, the last for Python 3.11, refuses a title that is not UTF-8 unless told. Later ones lack the argument.
    lenient = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    try:
        # FFmpeg would take a name with a colon for a URL.
        with path.open("rb") as file, av.open(file, container_options=options, **lenient) as container:
            if not container.streams.video:
                raise InputError(f"{path} holds no video stream. Name a video.")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise InputError(f"Cannot read the video {path}: FFmpeg has no decoder for it. Convert it to H.264.")
            stream.codec_context.thread_type = "AUTO"
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"Cannot read the video {path}: {error.strerror}. Copy or convert it again.") from None


def _is_mirrored(frame: Any) -> bool:
    """Such a display matrix is a flip from top to bottom, and then `frame.rotation`."""
    from av.sidedata.sidedata import SideDataContainer

    # `frame.side_data` makes a reference cycle, which would keep large frames in memory.
    if (found := SideDataContainer(frame).get("DISPLAYMATRIX")) is None:  # type: ignore[call-arg]
        return False
    return bool(np.linalg.det(np.frombuffer(bytes(found), np.int32).reshape(3, 3)[:2, :2]) < 0)


def shown_at(frames: Iterable[tuple[T, float]], fps: float) -> Iterator[T]:
    """From frames with the second at which each leaves the screen, those that are on it at 0, 1 / fps, 2 / fps, ..."""
    count = 0
    for frame, end in frames:
        while count / fps + _CLOCK_ERROR_SECONDS < end:
            yield frame
            count += 1


def _with_end_times(frames: Iterator[Any], usual_fps: Fraction | int) -> Iterator[tuple[Any, float]]:
    """A frame ends when the next begins. Where timestamps are missing or out of order, the usual rate stands in."""
    if (previous := next(frames, None)) is None:
        return
    end = 0.0
    for frame in frames:
        gap = 0 if None in (frame.time, previous.time) else frame.time - previous.time
        end += gap if gap > 0 else 1 / usual_fps
        yield previous, end
        previous = frame
    yield previous, end + float((previous.duration or 0) * (previous.time_base or 0) or 1 / usual_fps)


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float = 30) -> None:
    """Write (H, W, 3) uint8 sRGB frames as H.264. An odd side takes full-resolution colour, which some players lack."""
    av = import_extra("av", "capture")
    frames = iter(frames)
    first = next(frames)
    height, width = first.shape[:2]
    rate, layout = Fraction(fps).limit_denominator(1001), "yuv444p" if height % 2 or width % 2 else "yuv420p"
    with written_atomically(path) as partial, partial.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("h264", rate, {"crf": "18"}, height=height, width=width, pix_fmt=layout)
        context = stream.codec_context
        context.colorspace = usual_matrix(width, height)  # right even for a player that ignores the tags
        context.color_primaries, context.color_trc = BT709, SRGB
        context.color_range = av.video.reformatter.ColorRange.MPEG
        matrix = "ITU709" if context.colorspace == BT709 else "ITU601"
        for pixels in chain([first], frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            container.mux(stream.encode(frame.reformat(format=layout, dst_colorspace=matrix, dst_color_range="MPEG")))
        container.mux(stream.encode())
