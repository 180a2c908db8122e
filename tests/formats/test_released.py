"""What earlier releases stored. `record.py` writes it."""

import json
import tarfile
from pathlib import Path

import pytest
import yaml

from recipes import ndsdf
from tests import tiny
from tests.formats.record import STORED
from tests.helpers import ROOT, assert_identical, metric_rows, summary, weights
from tests.training import frozen_recipe
from toolkit import InputError, load_run
from toolkit.training.checkpoints import store
from toolkit.training.checkpoints.store import FORMAT_VERSION
from toolkit.training.checkpoints.weights import read_weights
from toolkit.training.config import layers
from toolkit.training.settings import flatten

FOLDER = ROOT / "tests/formats"
# The first release decoded video otherwise. The second gives these losses when it resumes with today's decoding.
WITH_TRUE_COLORS = {
    "frame_vae": [0.40233, 0.37695],
    "video_decoder": [1.81911, 1.42980],
    "video_generator": [0.84220, 0.88780],
}


def versions_with(name):
    return [version for version in range(1, FORMAT_VERSION + 1) if name in STORED[version]]


def unpack(version, name, monkeypatch):
    with tarfile.open(FOLDER / f"version-{version}.tar.xz") as file:
        file.extractall(members=[each for each in file if each.name.split("/")[0] == name], filter="data")
    monkeypatch.chdir(name)


@pytest.mark.parametrize(("version", "name"), [(v, name) for name in tiny.RECIPES for v in versions_with(name)])
def test_a_stored_run_resumes_with_the_losses_that_it_would_have_had(version, name, monkeypatch):
    unpack(version, name, monkeypatch)
    moved = "" if name == "template" else "data.path=data"
    moved += " data.cache_dir=cache" if name in tiny.clips.TINY else ""
    moved += " decoder=decoder.safetensors" if name == "video_generator" else ""
    tiny.call(name, "train", f"run.resume=run {moved}")
    assert summary("run")["status"] == "finished" and "Resuming from" in Path("run/train.log").read_text()
    losses = json.loads(Path("losses.json").read_text())
    losses[2:] = WITH_TRUE_COLORS.get(name, losses[2:])
    expected = pytest.approx(losses, rel=1e-3)  # another processor rounds otherwise
    assert [row["loss"] for row in metric_rows("run")] == expected


@pytest.mark.parametrize("version", versions_with("template"))
def test_stored_weights_start_a_run(version, monkeypatch):
    unpack(version, "template", monkeypatch)
    tiny.call("template", "train", "width=8 steps=1 lr=1e-30 run.init_from=finished/model.safetensors run.dir=b")
    assert_identical(weights("b"), weights("finished"))


@pytest.mark.parametrize("version", versions_with("mae"))
def test_a_stored_export_is_the_encoder_of_its_run(version, monkeypatch):
    unpack(version, "mae", monkeypatch)
    probes = [
        tiny.call("classify", "train", f"data.path=data mode=linear steps=1 batch_size=4 encoder.name={source}")
        for source in ("export", "run")
    ]
    assert_identical(probes[0].state_dict(), probes[1].state_dict())


@pytest.mark.parametrize("version", versions_with("video_generator"))
def test_a_stored_folder_of_clips_is_continued(version, monkeypatch):
    unpack(version, "video_generator", monkeypatch)
    first = {path: path.stat().st_mtime for path in Path("clips").glob("0*")}
    manifest = Path("clips/manifest.jsonl").read_bytes()
    Path("clips/manifest.jsonl").write_text("edited")
    with pytest.raises(InputError, match=r"manifest\.jsonl exists"):
        tiny.call("video_generator", "generate", "run.dir=run prompt=down repeats=2 out=clips")
    Path("clips/manifest.jsonl").write_bytes(manifest)
    tiny.call("video_generator", "generate", "run.dir=run prompt=down repeats=2 out=clips")
    assert Path("clips/manifest.jsonl").read_bytes().startswith(manifest)
    assert first and all(path.stat().st_mtime == time for path, time in first.items())
    assert len(list(Path("clips").glob("0*"))) == 2 * len(first)


@pytest.mark.parametrize("version", versions_with("frozen"))
def test_a_stored_run_with_frozen_weights_resumes_and_its_trainable_export_loads(version, monkeypatch):
    unpack(version, "frozen", monkeypatch)
    frozen_recipe.call("run.dir=run")
    expected = pytest.approx(json.loads(Path("losses.json").read_text()), rel=1e-3)
    assert [row["loss"] for row in metric_rows("run")] == expected and "Resuming" in Path("run/train.log").read_text()
    loaded = load_run("finished", frozen_recipe.build_model).model
    assert_identical(loaded.state_dict(), weights(".", "whole.safetensors"))


def test_checkpoints_of_both_versions_are_pruned_as_one_series_and_whole_weights_stay_at_version_1(monkeypatch):
    def versions():
        return [store.read_manifest(path)["format_version"] for path in store.list_checkpoints(Path("run"))]

    unpack(1, "template", monkeypatch)
    tiny.call("template", "train", "run.resume=run run.stop_at_step=3")
    assert versions() == [1, 2]
    tiny.call("template", "train", "run.resume=run")
    assert versions() == [2, 2]
    for path in ("run/model.safetensors", "run/checkpoints/step-00000004/export.safetensors"):
        assert read_weights(Path(path))[1]["format_version"] == 1


def test_a_stored_room_resumes_from_python_as_it_was_trained(monkeypatch):
    unpack(1, "ndsdf", monkeypatch)
    (saved,) = Path("run").glob("checkpoints/*/config.yaml")
    settings = yaml.safe_load(saved.read_text())
    settings["data"]["path"], settings["run"]["dir"], settings["run"]["stop_at_step"] = "data", "run", None
    ndsdf.train(ndsdf.Config(**settings))
    expected = pytest.approx(json.loads(Path("losses.json").read_text()), rel=1e-3)
    assert [row["loss"] for row in metric_rows("run")] == expected


@pytest.mark.parametrize(
    ("archive", "name", "preset"), [(1, "mae", "paper.yaml"), ("2-results", "classify", "finetune.yaml")]
)
def test_a_repeated_command_resumes_a_stored_run_whose_preset_now_says_otherwise(archive, name, preset, monkeypatch):
    unpack(archive, name, monkeypatch)
    with pytest.warns(UserWarning, match="keeps its stored"):
        tiny.call(name, "train", f"{preset} data.path=data run.dir=run run.workers=0")
    assert summary("run")["status"] == "finished" and "changed" not in Path("run/train.log").read_text()


def test_another_preset_than_a_runs_own_is_refused(monkeypatch):
    tiny.write_data("classify")
    words = f"{tiny.WORDS['classify']} steps=3 run.dir=run"
    for command, stop in ((f"linear.yaml {words}", 1), ("run.resume=run", 2)):
        monkeypatch.setattr("sys.argv", ["classify.py", *command.split()])
        tiny.call("classify", "train", f"{command} run.stop_at_step={stop}")
    assert "linear.yaml" in json.loads(Path("run/environment.json").read_text())["first_command"]
    with pytest.raises(InputError, match="trained otherwise"):
        tiny.call("classify", "train", f"finetune.yaml {words}")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("preset", ["cpu.yaml", "scannet.yaml"])
def test_a_preset_that_is_unchanged_draws_no_warning(preset, monkeypatch):
    first = layers.load_config(ndsdf.Config, [preset, "run.dir=run"])
    monkeypatch.setattr(layers, "_saved_settings", lambda *_: flatten(first.model_dump(mode="json")))
    assert layers.load_config(ndsdf.Config, [preset, "run.dir=run"]) == first


def test_a_stored_runs_settings_win_over_a_shipped_preset_but_not_over_the_users_own_words(monkeypatch):
    def load(*words):
        return layers.load_config(ndsdf.Config, [*words, "run.dir=run"])

    preset = load("cpu.yaml")
    monkeypatch.setattr(layers, "_saved_settings", lambda *_: {"steps": "7000", "batch_size": "8"})
    with pytest.warns(UserWarning, match="keeps its stored batch_size, .*rays_per_image, .*which"):
        cfg = load("cpu.yaml")
    assert (cfg.steps, cfg.batch_size, cfg.sampler.min_weight, cfg.data.fusion.max_cells) == (7000, 8, 0, 300_000)
    assert cfg.mesh.cell_size is None
    with pytest.warns(UserWarning, match="keeps its stored"):
        for_a_verb = layers.load_config(ndsdf.Config, ["cpu.yaml", "run.dir=run"], trained=True)
    assert (for_a_verb.steps, for_a_verb.mesh) == (7000, preset.mesh)
    Path("mine.yaml").write_text("steps: 9")
    assert (load("mine.yaml").steps, load("cpu.yaml", "run.allow_changes=true").batch_size) == (9, preset.batch_size)
