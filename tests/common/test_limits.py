"""Files beyond the stated limits are refused before they cost time or memory."""

import io
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from toolkit import InputError, RecipeConfig
from toolkit.common.text import read_json, read_text
from toolkit.images.arrays import read_array
from toolkit.images.files import read_header, read_rgb
from toolkit.training.config.layers import load_config

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAUGHS, "100,000 values"),
        ("a: &a [*a]", "100,000 values"),
        ("a: " + "[" * 5000, "32 levels"),
        ("#" * (2**20 + 1), "1 MiB"),
    ],
    ids=["aliases", "cycle", "nesting", "size"],
)
def test_settings(text, message):
    Path("a.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"a\.yaml .*{message}"):
        load_config(RecipeConfig, ["a.yaml"])


def test_a_modest_alias_in_a_folder_with_spaces_and_accents_is_read():
    path = Path("mes réglages/été.yaml")
    path.parent.mkdir()
    path.write_text("steps: &n 5\nrun:\n  log_every: *n\n  dir: mes résultats/à voir", encoding="utf-8")
    cfg = load_config(RecipeConfig, [str(path)])
    assert (cfg.steps, cfg.run.log_every, cfg.run.dir) == (5, 5, Path.cwd() / "mes résultats/à voir")


@pytest.mark.parametrize(
    ("text", "message"),
    [("[" * 40 + "]" * 40, "32 levels"), ("[" * 10**5, "32 levels"), ('{"a": 1, "a": 2}', "gives a twice")],
    ids=["nested", "beyond the parser", "repeated"],
)
def test_json(text, message):
    Path("a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_json(Path("a.json"))


def test_a_huge_or_endless_file():
    with Path("a.txt").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(InputError, match="2,048 MiB"):
        read_text(Path("a.txt"))
    with pytest.raises(InputError, match="1 MiB"):
        read_text(Path("/dev/zero"), 2**20)


def png_that_claims(side):
    Image.new("RGB", (1, 1)).save("a.png")
    content = bytearray(Path("a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("a.png").write_bytes(content)
    return Path("a.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_pixels():
    assert read_header(png_that_claims(20_000)).stored_size == (20_000, 20_000)
    for side in (20_001, 10**6):
        with pytest.raises(InputError, match="400,000,000 pixels"):
            read_rgb(png_that_claims(side))


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_pickled_and_oversized_arrays():
    objects, huge = io.BytesIO(), io.BytesIO()
    np.save(objects, np.array([Marker()]))
    np.lib.format.write_array_header_1_0(huge, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)})
    for content, message in (
        (objects.getvalue(), "pickled objects"),
        (pickle.dumps(Marker()), "is a pickle"),
        (huge.getvalue(), "over the limit"),
    ):
        with pytest.raises(ValueError, match=message):
            read_array(io.BytesIO(content))
    assert not Path("ran").exists()
