from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.video.planes import BT601, BT709, BT2020, COLORS, hlg, pq, srgb_light, to_primaries, to_ycbcr, write_planes
from toolkit import InputError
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


def test_an_unknown_codec_is_refused():
    write_timed("a.mp4", "h264", [0])
    Path("a.mp4").write_bytes(Path("a.mp4").read_bytes().replace(b"avc1", b"zzzz"))
    with pytest.raises(InputError, match="no decoder"):
        next(read_video(Path("a.mp4")))


def test_pixels_that_are_not_square_are_made_so():
    write_timed("a.mp4", "h264", [0], sample_aspect_ratio=Fraction(3, 2))
    assert next(read_video(Path("a.mp4"))).shape == (32, 48, 3)


def bars(name, count=6, **arguments):
    (frame,) = read_video(Path(name), **arguments)
    return frame[len(frame) // 2, (2 * np.arange(count) + 1) * frame.shape[1] // (2 * count)].astype(int)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize(("code", "weights"), [(1, BT709), (5, BT601), (6, BT601), (9, BT2020)])
def test_a_tagged_matrix_and_range_are_used(code, weights, bits, full):
    write_planes("a.mkv", to_ycbcr(COLORS / 255, weights), bits=bits, full=full, colorspace=code)
    assert np.abs(bars("a.mkv") - COLORS).max() <= 3


@pytest.mark.parametrize(("size", "weights"), [((1284, 536), BT709), ((720, 1280), BT709), ((720, 576), BT601)])
def test_untagged_video_gets_the_matrix_of_its_stored_size(size, weights):
    write_planes("a.mkv", to_ycbcr(COLORS / 255, weights), size)
    assert np.abs(bars("a.mkv", longest_side=96) - COLORS).max() <= 3


def test_a_matrix_that_cannot_be_converted_is_named():
    write_planes("a.mkv", to_ycbcr(COLORS / 255, BT709), colorspace=8)
    with pytest.raises(InputError, match=r"a\.mkv: its colour matrix"):
        bars("a.mkv")


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("tags", [{"colorspace": 9, "color_primaries": 9}, {}])
@pytest.mark.parametrize(("code", "encode"), [(18, hlg), (16, pq)])
def test_hdr_gives_the_colours_that_it_was_made_from(code, encode, tags, full):
    nits = 203 * to_primaries(srgb_light(COLORS / 255), 9)
    write_planes("a.mkv", to_ycbcr(encode(nits), BT2020), bits=10, full=full, color_trc=code, **tags)
    assert np.abs(bars("a.mkv") - COLORS).max() <= 2 and np.abs(bars("a.mkv", longest_side=48) - COLORS).max() <= 2


@pytest.mark.parametrize(("code", "encode"), [(18, hlg), (16, pq)])
def test_highlights_stay_apart_and_keep_their_hue(code, encode):
    nits = np.array([*([each] * 3 for each in (1e-9, 150, 203, 400, 1000)), [600, 300, 150]])
    write_planes("a.mkv", to_ycbcr(encode(to_primaries(nits, 9)), BT2020), bits=10, color_trc=code)
    *greys, orange = bars("a.mkv")
    levels, light = np.array(greys)[:, 1], srgb_light(orange / 255)
    assert levels[0] == 0 and levels[2] > 225 and np.diff(levels).min() >= 4 and np.ptp(greys, axis=1).max() <= 1
    assert light / light[0] == pytest.approx([1, 0.5, 0.25], abs=0.02)


@pytest.mark.parametrize(("primaries", "transfer"), [(9, 14), (12, 1), (12, 13)])
def test_wide_gamuts_are_converted(primaries, transfer):
    if transfer == 13:
        signal = 1.055 * to_primaries(srgb_light(COLORS / 255), primaries) ** (1 / 2.4) - 0.055
    else:
        signal = to_primaries((COLORS / 255) ** 2.4, primaries) ** (1 / 2.4)
    write_planes("a.mkv", to_ycbcr(signal, BT709), bits=10, colorspace=1, color_primaries=primaries, color_trc=transfer)
    assert np.abs(bars("a.mkv") - COLORS).max() <= 2


def write_turned(counter_clockwise, **flips):
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("h264", 30, width=64, height=32)
        stream.set_display_rotation(counter_clockwise, **flips)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(corner_marked(32, 64))) + stream.encode())


@pytest.mark.parametrize("counter_clockwise", [0, 90, 180, 270])
def test_a_mirroring_display_matrix_is_applied(counter_clockwise):
    write_turned(counter_clockwise, hflip=True)
    expected = ImageOps.mirror(Image.fromarray(corner_marked(32, 64)).rotate(counter_clockwise, expand=True))
    assert np.array_equal(next(read_video(Path("a.mp4")))[..., 0] > 128, np.array(expected)[..., 0] > 128)


@pytest.mark.parametrize(("size", "code", "weights"), [((720, 1280), 1, BT709), ((33, 64), 6, BT601)])
def test_written_samples_match_their_tags_and_what_players_assume(size, code, weights):
    write_video(Path("a.mp4"), [np.full((*size, 3), color, np.uint8) for color in COLORS[:3]])
    with av.open("a.mp4") as container:
        frames = list(container.decode(video=0))
    assert {(f.colorspace, f.color_range, f.color_primaries, f.color_trc) for f in frames} == {(code, 1, 1, 13)}
    samples = np.array([[bytes(plane)[0] for plane in frame.planes] for frame in frames])
    assert np.abs(to_ycbcr(COLORS[:3] / 255, weights) * [219, 224, 224] + [16, 128, 128] - samples).max() < 2
