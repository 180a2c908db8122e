from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from toolkit.images.video import read_video, write_video


def corner_marked(height, width):
    picture = np.zeros((height, width, 3), np.uint8)
    picture[:16, :16] = 250, 30, 30
    return picture


def test_a_video_keeps_its_frames_and_colours():
    write_video(Path("a.mp4"), [corner_marked(33, 65)] * 3)
    frames = np.stack(list(read_video(Path("a.mp4"))))
    assert frames.shape == (3, 33, 65, 3) and np.abs(frames[:, 4, 4] - np.array([250, 30, 30])).max() < 6
    assert next(read_video(Path("a.mp4"), longest_side=32)).shape == (16, 32, 3)


@pytest.mark.parametrize(
    ("counter_clockwise", "shape", "corner"), [(-90, (64, 32), (4, -4)), (180, (32, 64), (-4, -4))]
)
def test_a_phones_rotation_is_applied(counter_clockwise, shape, corner):
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("h264", 30, width=64, height=32)
        stream.set_display_rotation(counter_clockwise)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(corner_marked(32, 64))) + stream.encode())
    (frame,) = read_video(Path("a.mp4"))
    assert frame.shape[:2] == shape and frame[corner][0] > 200


@pytest.mark.parametrize("size", [(253, 256), (32, 64)])
def test_odd_and_even_sizes_keep_their_colours_and_rate(size):
    colors = np.array([[250, 30, 30], [20, 200, 90], [128, 128, 128]], np.uint8)
    write_video(Path("a.mp4"), [np.broadcast_to(color, (*size, 3)) for color in colors], 12.5)
    frames = np.stack(list(read_video(Path("a.mp4"), fps=12.5)))
    assert frames.shape == (3, *size, 3) and np.abs(frames - colors[:, None, None].astype(int)).max() < 5


def write_timed(name, codec, milliseconds, **attributes):
    """Frame k is a grey of 20 k."""
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 30, width=32, height=32, time_base=Fraction(1, 1000))
        stream.codec_context.time_base = Fraction(1, 1000)
        for key, value in attributes.items():
            setattr(stream.codec_context, key, value)
        for index, start in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 20 * index, np.uint8))
            frame.pts, frame.time_base = start, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def shown(name, fps):
    return [round(frame.mean() / 20) for frame in read_video(Path(name), fps=fps)]


def test_frames_are_sampled_by_timestamp():
    write_timed("uneven.mkv", "h264", [500, 520, 540, 600, 900, 1000, 1100])
    assert shown("uneven.mkv", 10)[:7] == [0, 3, 3, 3, 4, 5, 6]
    write_timed("rounded.webm", "libvpx", [round(1000 * index / 30) for index in range(12)])
    assert shown("rounded.webm", 30) == list(range(12)) and shown("rounded.webm", 10) == [0, 3, 6, 9]
    first, *others = (Image.new("L", (8, 8), 20 * index) for index in range(3))
    first.save("a.gif", save_all=True, append_images=others, duration=[100, 300, 200])
    assert shown("a.gif", 10) == [0, 1, 1, 1, 2, 2]


def test_a_title_that_is_not_utf8_does_no_harm():
    with av.open("a.mp4", "w") as container:
        container.metadata["title"] = "cafX!"
        stream = container.add_stream("h264", 30, width=64, height=32)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(corner_marked(32, 64))) + stream.encode())
    Path("a.mp4").write_bytes(Path("a.mp4").read_bytes().replace(b"cafX!", b"caf\xe9!"))
    assert len(list(read_video(Path("a.mp4")))) == 1


def test_pixels_that_are_not_square_are_made_so():
    write_timed("a.mp4", "h264", [0], sample_aspect_ratio=Fraction(3, 2))
    assert next(read_video(Path("a.mp4"))).shape == (32, 48, 3)
