import sys
from pathlib import Path

import pytest
from pydantic import PositiveFloat

from toolkit import InputError, RecipeConfig, RunSettings, Settings, Weight, main
from toolkit.training.config.layers import load_config


class Data(Settings):
    path: Path | None = None
    name: str = "a"


class Config(RecipeConfig):
    steps: int = 7
    lr: PositiveFloat = 0.1
    """Peak learning rate."""
    weight: Weight = 1.0
    data: Data = Data()
    run: RunSettings = RunSettings(log_every=3)


def train(cfg: Config):
    """Train it."""
    print("train", cfg.lr)


def predict(cfg: Config):
    print("predict", cfg.out.name)


def call(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["recipe.py", *words])
    main(train, predict)


def test_overrides_beat_later_files_which_beat_earlier_ones():
    Path("a.yaml").write_text("lr: 1\nsteps: 2\nbatch_size: 3\nrun:\n  seed: 5")
    Path("b.yaml").write_text("lr: 2\nsteps: 4\nrun.workers: 1")
    cfg = load_config(Config, ["lr=3", "a.yaml", "b.yaml"])
    assert (cfg.lr, cfg.steps, cfg.batch_size, cfg.run.seed, cfg.run.workers) == (3, 4, 3, 5, 1)


def test_setting_one_key_keeps_the_recipes_defaults_for_its_section():
    assert load_config(Config, ["run.seed=1"]).run.log_every == 3
    assert Config(run={"seed": 1}).run.log_every == 3


@pytest.mark.parametrize("text", ["no", "010", "1e3", "a: b #c", "[x] é", "a=b", "$(ls)"])
def test_text_stays_text(text):
    cfg = load_config(Config, [f"data.name={text}", f"data.path={text}"])
    assert (cfg.data.name, str(cfg.data.path)) == (text, text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_as_windows_saves_it(encoding):
    text = "lr: 1e-3\r\n\r\nweight: [0, 0.5, 1, 2]\r\ndata:\r\n  name: küche\r\nrun:\r\n  precision: no\r\n"
    Path("a.yaml").write_bytes(text.encode(encoding))
    cfg = load_config(Config, ["a.yaml"])
    assert (cfg.lr, cfg.weight, cfg.data.name, cfg.run.precision) == (0.001, (0, 0.5, 1, 2), "küche", "no")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr: 1\nlr: 2", "a.yaml, line 2: lr is set twice"),
        ("stepz: 1", "a.yaml: Unknown setting stepz. Did you mean steps?"),
        ("lr: -1", "a.yaml: lr cannot be '-1': input should be greater than 0"),
        ("lr: [1", "a.yaml, line 1"),
        ("lr=1", "a.yaml does not hold settings"),
        ("lr: !!python/object/apply:os.getcwd []", "a.yaml, line 1"),
    ],
)
def test_a_bad_file_is_named(content, message):
    Path("a.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        load_config(Config, ["a.yaml"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run.sed=1"], "Did you mean run.seed?"),
        (["seed=1"], "Did you mean run.seed?"),
        (["data=x"], "such as data.path"),
        (["lr=nan"], "lr cannot be 'nan'"),
        (["weight=[0,1]"], "a ramp [start, end, first, last]"),
        (["weight=[100,200,0,1]"], "fractions of the run"),
        (["--lr", "1"], "write lr=VALUE"),
        (["predcit"], "Did you mean predict?"),
        (["lr=1", "predict"], "must come first"),
        (["missing.yaml"], "Cannot read missing.yaml"),
        (["run.dir="], "has no value"),
        (["out=x"], "Set run.dir"),
        (["run.resume=nowhere"], "does not exist"),
        (["run.resume=latest"], "holds no checkpoint"),
    ],
)
def test_a_bad_command_exits_with_2_and_the_way_out(monkeypatch, capsys, words, message):
    with pytest.raises(SystemExit) as exit_info:
        call(monkeypatch, *words)
    assert exit_info.value.code == 2
    assert message in capsys.readouterr().err


def test_python_callers_get_the_same_error_type():
    with pytest.raises(InputError, match=r"run\.sed\. Did you mean run\.seed"):
        Config(run={"sed": 1})
    with pytest.raises(InputError, match="keep_last cannot be 0"):
        RunSettings(keep_last=0)


def test_verbs(monkeypatch, capsys):
    call(monkeypatch, "lr=2")
    call(monkeypatch, "predict", "out=x")
    assert capsys.readouterr().out == "train 2.0\npredict x\n"


def test_help_gives_defaults_and_docstrings(monkeypatch, capsys):
    call(monkeypatch, "--help")
    text = " ".join(capsys.readouterr().out.split())
    for part in ("train Train it.", "lr=0.1 Peak learning rate.", "steps=7 The run's length", "run.log_every=3 Steps"):
        assert part in text


def test_a_setting_may_be_required_but_not_a_dict():
    class Needy(RecipeConfig):
        classes: int

    assert load_config(Needy, ["classes=3"]).classes == 3
    with pytest.raises(InputError, match="classes has no default"):
        load_config(Needy, [])
    with pytest.raises(TypeError, match="Make it a Settings"):

        class Loose(RecipeConfig):
            weights: dict[str, float]


def test_a_section_that_is_given_as_an_object_keeps_the_recipes_defaults():
    class Own(RecipeConfig):
        run: RunSettings = RunSettings(keep_best=1, log_every=7)

    run = Own(run=RunSettings(log_every=50, seed=3)).run
    assert (run.keep_best, run.log_every, run.seed) == (1, 50, 3)


def test_a_verb_without_its_run_asks_for_that_before_a_required_setting():
    class Own(RecipeConfig):
        photos: Path

    with pytest.raises(InputError, match=r"^Set run\.dir.*\nphotos has no default"):
        load_config(Own, [], trained=True)
