from pathlib import Path

import av
import numpy as np
import pytest

from toolkit.images import read_video, write_video


def corner_marked(height, width):
    picture = np.zeros((height, width, 3), np.uint8)
    picture[:16, :16] = 250, 30, 30
    return picture


def test_a_video_keeps_its_frames_and_colours():
    write_video(Path("a.mp4"), [corner_marked(33, 65)] * 3)
    frames = np.stack(list(read_video(Path("a.mp4"))))
    assert frames.shape == (3, 32, 64, 3) and np.abs(frames[:, 4, 4] - np.array([250, 30, 30])).max() < 6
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
