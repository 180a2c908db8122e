"""`toolkit list` and `toolkit copy`, and a copy in use."""

import os
import pty
import re
import shlex
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

import pytest
import trimesh

import toolkit
from recipes import ndsdf
from tests import tiny
from tests.helpers import ROOT, command, environment, fork, forked, metric_rows, summary, weights
from toolkit import InputError
from toolkit.commands.shipped import copy_recipe


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text())
    assert count == 1, pattern
    path.write_text(text)


def test_list_shows_every_recipe_and_preset():
    output = fork("toolkit/__main__.py", "list")
    assert re.findall(r"^(\w+)  ", output, re.MULTILINE) == tiny.RECIPES
    assert len(re.findall(r"\w+\.yaml(?!])", output)) == len(list(ROOT.glob("configs/*/*.yaml")))


def test_an_edited_copy_trains_resumes_and_exports_from_another_folder():
    output = fork("toolkit/__main__.py", "copy", "ndsdf", "mes pièces/my_room.py")
    assert "Next: accelerate launch 'mes pièces/my_room.py'" in output
    copy = Path("mes pièces/my_room.py").absolute()
    assert (copy.parent / "configs/my_room/quick.yaml").read_text() == (ROOT / "configs/ndsdf/quick.yaml").read_text()
    edit(copy, r"class Config\(.*\n", r"\g<0>    tints: int = 3\n")
    edit(copy, r" +self\.density = .*\n", r"\g<0>        self.tint = nn.Parameter(torch.ones(cfg.tints))\n")
    edit(copy, r"expose\(rgb,", "expose(rgb * self.tint,")
    (copy.parent / "configs/my_room/mine.yaml").write_text("tints: 1\nsteps: 4\n")

    tiny.write_data("ndsdf")
    output = fork(copy, "quick.yaml", "mine.yaml", *tiny.WORDS["ndsdf"].split(), "run.dir=a", "run.stop_at_step=2")
    output = fork(*shlex.split(re.search("with: .*python (.*)", output)[1]))
    assert summary("a")["status"] == "finished" and weights("a")["tint"].shape == (1,) and weights("a")["tint"] != 1
    assert shlex.split(output.splitlines()[-1]) == [
        "Next:",
        "python",
        str(copy),
        "export",
        f"run.dir={Path('a').absolute()}",
    ]
    fork(copy, "mesh", "run.dir=a", "out=room.glb")
    assert len(trimesh.load_mesh("room.glb").faces) == len(trimesh.load_mesh("a/mesh.ply").faces)


def test_a_copy_trains_without_the_paragraphs_of_the_colour_and_prior_losses():
    copy_recipe("ndsdf", copy := Path("my_room.py").absolute())
    edit(copy, r"    # Colour, with more weight.*\n(.+\n)+", "")
    edit(copy, r"    # The adaptive priors.*\n(.+\n)+", "")
    tiny.write_data("ndsdf")
    fork(copy, *tiny.WORDS["ndsdf"].split(), "steps=2", "loss.plain_depth=1", "run.dir=a")
    assert metric_rows("a")[-1].keys() & {"color", "depth", "color_mse", "plain_depth"} == {"color_mse", "plain_depth"}


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("ndsdf", "taken.py", "never overwritten"),
        ("ndsdf", "other.py", "cpu.yaml exists"),
        ("ndsdf", "blocked.py", "Cannot write"),
        ("ndfs", "a.py", "Did you mean ndsdf"),
        ("mae", "torch.py", "would hide the module"),
        ("mae", "random.py", "would hide the module"),
        ("mae", "mine", "Write mine.py"),
    ],
)
def test_a_copy_that_is_refused_changes_nothing(name, target, message):
    Path("configs/other").mkdir(parents=True)
    for path in ("taken.py", "configs/other/cpu.yaml", "configs/blocked"):
        Path(path).write_text("mine")
    before = files()
    with pytest.raises(InputError, match=message):
        copy_recipe(name, Path(target))
    assert files() == before


def test_a_copy_among_a_checkouts_recipes_has_its_presets_among_theirs():
    for folder in ("recipes", "configs"):
        Path(folder).mkdir()
    copy_recipe("byol", Path("recipes"))
    assert Path("recipes/byol.py").is_file() and Path("configs/byol/paper.yaml").is_file()


def test_a_preset_is_found_by_name_unless_a_file_has_that_name():
    for word in ("cpu.yaml", "configs/ndsdf/cpu.yaml"):
        assert toolkit.load_config(ndsdf.Config, [word]).rays_per_image == 128
    Path("cpu.yaml").write_text("steps: 5")
    assert toolkit.load_config(ndsdf.Config, ["cpu.yaml"]).steps == 5
    for word, message in (("cpus.yaml", "none of the presets: cpu.yaml"), ("mine/cpu.yaml", "mine/cpu.yaml")):
        with pytest.raises(InputError, match=message):
            toolkit.load_config(ndsdf.Config, [word])


def test_a_shipped_recipe_runs_in_place_with_one_bar_on_a_terminal_and_none_in_its_log():
    words = [*command("", launcher="accelerate")[:-1], "-m", "toolkit.recipes.template"]
    leader, follower = pty.openpty()
    termios.tcsetwinsize(follower, (24, 100))
    with subprocess.Popen(
        [*words, "run.dir=a", "steps=100", "run.stop_at_step=60"], stdout=follower, stderr=follower, env=environment()
    ):
        os.close(follower)
        shown = b""
        with suppress(OSError):  # the terminal has closed
            while part := os.read(leader, 4096):
                shown += part
    os.close(leader)
    assert set(re.findall(rb"\| \d+/(\d+) \[", shown)) == {b"100"}
    resume = re.search(r"with: .*python -m (toolkit\.recipes\.template .*)", Path("a/train.log").read_text())
    Path("as_module.py").write_text("import runpy, sys; runpy.run_module(sys.argv.pop(1), None, '__main__', True)")
    with forked(Path("as_module.py").absolute(), *shlex.split(resume[1])) as (ranks, log):
        assert ranks.wait(400) == [0], log.read_text()
        output = log.read_bytes()
    assert metric_rows("a")[-1]["step"] == 100 and b"Finished 100 steps" in output
    assert not re.search(rb"[\x00-\x09\x0b-\x1f]", output + Path("a/train.log").read_bytes())
