"""The docs' commands run, and their keys, links and generated pages are current."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import toolkit
import toolkit.images
from tests import tiny
from tests.helpers import ROOT, fork, launch, summary
from toolkit.training.config.layers import load_config
from toolkit.training.settings import leaf_fields

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
KEYS = {key for name in tiny.RECIPES for key, _, _ in leaf_fields(tiny.recipe(name).Config)}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(block):
    if re.search(r"(?m)^for .* do$", block):  # bash unrolls the loops
        echoes = 'set -f; python() { echo python "$@"; }; toolkit() { echo toolkit "$@"; }\n'
        block = subprocess.check_output(["bash", "-c", echoes + block], text=True)
    return [words for line in block.replace("\\\n", "").splitlines() if (words := shlex.split(line, comments=True))]


def recipe_call(words):
    """The recipe, the verb and the settings, if these words run a shipped recipe."""
    for index, word in enumerate(words):
        if found := re.fullmatch(r"recipes/([a-z_]+)\.py|toolkit\.recipes\.([a-z_]+)", word):
            name, rest = found[1] or found[2], words[index + 1 :]
            verb = rest.pop(0) if rest and rest[0].isalpha() else "train"
            return name, verb, rest
    return None


def test_the_reference_is_current_and_explains_every_key():
    launch("docs/write_settings.py", "new", launcher="python")  # pydantic loses the docstrings of a file imported twice
    pages = {path.name: path.read_text() for path in Path("new").iterdir()}
    assert pages == {path.name: path.read_text() for path in ROOT.glob("docs/settings/*")}, "run docs/write_settings.py"
    assert not re.findall(r".*\|  \|\n", "".join(pages.values()))


@each_page
def test_links_keys_and_commands_are_current(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path
    sections = {key.partition(".")[0] for key in KEYS if "." in key}
    named = {key for key in re.findall(r"`([a-z_]+\.[a-z_.0-9]+)[`=]", text) if key.partition(".")[0] in sections}
    files = {key for key in named if key.endswith((".py", ".ply", ".json", ".safetensors", ".png", ".yaml"))}
    in_python = {f"run.{name}" for name in (*dir(toolkit.Run), *dir(toolkit.TrainedRun))} | {"model.conv1.stride"}
    assert named - files - in_python - KEYS == set()
    for words in (words for block in blocks(page, "sh") for words in commands(block)):
        if (call := recipe_call(words)) and call[0] in tiny.RECIPES:
            name, verb, settings = call
            assert callable(getattr(tiny.recipe(name), verb))
            load_config(tiny.recipe(name).Config, settings)


@pytest.mark.parametrize("name", [name for name in tiny.RECIPES if name != "template"])
def test_a_recipes_page_runs_on_tiny_data(name):
    tiny.write_data(name)
    for placeholder in ("SCENE", "DATA", "IMAGES", "LABELLED", "CLIPS"):
        shutil.copytree("data", placeholder)
    shutil.copytree("data/images" if name == "segment" else "data", "PHOTOS")
    small = [
        word for word in tiny.WORDS[name].split() if not word.startswith(("data.path", "decoder=", "data.val_names"))
    ]
    if name == "segment":
        for split in ("train", "val", "test"):
            shutil.copytree("data", f"DATA/{split}")
        for folder in ("images", "masks"):
            shutil.rmtree(f"DATA/{folder}")
    elif name == "classify":
        tiny.call("byol", "train", f"{tiny.WORDS['byol']} steps=1 run.dir=PRETRAINED")
        small = ["batch_size=4"]
        shutil.copytree("data/val", "OTHER")
    elif name == "video_decoder":
        tiny.call("frame_vae", "train", f"{tiny.WORDS['frame_vae']} steps=1 run.dir=VAE")
    elif name == "video_generator":
        Path("decoder").rename("DECODER")
    for words in commands(blocks(f"docs/{name}.md", "sh")[0]):
        _, verb, settings = recipe_call(words)
        tiny.call(name, verb, " ".join([*settings, *small, "steps=4"] if verb == "train" else settings))
        if verb == "train":
            assert summary(settings[-1].removeprefix("run.dir="))["status"] == "finished"


@pytest.mark.parametrize("page", ["recipes", "runs"])
def test_the_quick_commands_run_as_written(page, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    Path("recipes").symlink_to(ROOT / "recipes")
    for words in commands(blocks(f"docs/{page}.md", "sh")[0]):
        words = [str(path) for word in words for path in (sorted(Path().glob(word)) if "*" in word else [word])]
        script, *rest = words[1 + (words[0] == "accelerate") :]
        output = (
            fork("toolkit/__main__.py", script, *rest)
            if words[0] == "toolkit"
            else fork(Path(script).absolute(), *rest)
        )
    assert output.endswith(("8 ok\n", "arms.csv\n"))


def test_the_python_examples_run():
    names = {}
    for block in blocks("docs/notebooks.md", "python")[:2]:
        exec(block, names)
    assert names["run"].summary["step"] == 300
    names = dict(vars(names["template"]))
    exec(blocks("docs/recipes.md", "python")[0], names)
    names["predict"](load_config(names["Config"], ["run.dir=runs/first"], trained=True))
    assert Path("runs/first/prediction.txt").read_text() in ("0\n", "1\n", "2\n")
