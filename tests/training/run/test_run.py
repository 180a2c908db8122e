import functools
import json
import math
import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from recipes import template
from tests.helpers import assert_identical, metric_rows, summary, weights
from toolkit import EMA, InputError, RecipeConfig, Run, guarded_step, load_trained, make_accelerator, scale_lr
from toolkit.training.checkpoints import checkpointer, saving, store
from toolkit.training.config.layers import load_config
from toolkit.training.run import folder as run_folder
from toolkit.training.run.journal import Journal


class Config(RecipeConfig):
    steps: int = 12
    lr: float = 0.01
    outputs: int = 2


def build_model(cfg):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4), nn.Linear(4, cfg.outputs))
    model[2].weight = model[0].weight
    return model


def train(*words, during=lambda run, step: None, after=lambda run: None, facts=None):
    cfg = load_config(Config, ["run.dir=a", "run.trackers=[]", *words])
    accelerator = make_accelerator(cfg.run)
    network = build_model(cfg)
    ema = EMA(network, 0.5)
    model, optimizer = accelerator.prepare(network, torch.optim.AdamW(network.parameters(), cfg.lr, fused=True))
    with Run(cfg, accelerator, network, state={"ema": ema}, export=ema.model, facts=facts, minimize="error") as run:
        for step in run.steps():
            scale_lr(optimizer, 1)
            optimizer.zero_grad()
            loss = model(torch.randn(8, 4)).square().mean()
            accelerator.backward(loss)
            ema.update(guarded_step(optimizer, accelerator))
            run.log(loss=loss, count=step, lr=optimizer.param_groups[0]["lr"])
            during(run, step)
        after(run)
    return ema.model


def saved_steps(folder="a"):
    return [store.checkpoint_step(path) for path in store.list_checkpoints(Path(folder))]


def at(step, action):
    return lambda run, current: action(run) if current == step else None


def crash(run):
    raise RuntimeError("crash")


def test_the_run_folder():
    model = train("run.log_every=5", "run.trackers=[tensorboard]", after=lambda run: run.report(score=0.5))
    assert [(row["step"], row["count"]) for row in metric_rows("a")] == [(5, 2), (10, 7), (12, 10.5)]
    last = metric_rows("a")[-1]
    assert last["score"] == summary("a")["metrics"]["score"] == 0.5
    assert last["steps_per_second"] > 1 and last["peak_memory_gb"] > 0.05
    assert (summary("a")["status"], summary("a")["step"], summary("a")["processes"]) == ("finished", 12, 1)
    assert Path("a/recipe.py").read_text() == Path(__file__).read_text()
    assert "torch" in json.loads(Path("a/environment.json").read_text())["packages"]
    assert "score 0.5" in Path("a/train.log").read_text()
    assert_identical(weights("a"), dict(model.state_dict()))
    assert len({path.stat().st_mode for path in Path("a").rglob("[!.]*") if path.is_file()}) == 1
    events = EventAccumulator("a/trackers/test_run").Reload().Scalars("count")
    assert [(event.step, event.value) for event in events] == [(5, 2), (10, 7), (12, 10.5)]


def test_stops_crashes_and_evaluations_leave_the_result_alone():
    train("run.dir=straight")
    train("run.stop_at_step=3", after=crash)
    assert (summary("a")["status"], summary("a")["step"]) == ("stopped", 3)
    with pytest.raises(RuntimeError, match="crash"):
        train("run.checkpoint_every=3", "run.log_every=1", during=at(8, crash))
    assert (summary("a")["status"], saved_steps()) == ("failed", [3, 6])
    train(during=lambda run, step: torch.rand(3))
    assert_identical(weights("a"), weights("straight"))
    assert [row["step"] for row in metric_rows("a")] == list(range(3, 13))


def test_another_seed_gives_other_weights():
    assert not torch.equal(train()[0].weight, train("run.dir=b", "run.seed=1")[0].weight)


def test_a_finished_run_takes_no_further_step():
    train(during=at(11, lambda run: run.report(error=0.25)))
    train(during=lambda run, step: crash(run))
    assert (summary("a")["status"], summary("a")["metrics"]["error"]) == ("finished", 0.25)


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_ends_the_step_saves_and_restores_the_handlers(number, raised):
    before = signal.getsignal(number)
    with pytest.raises(raised):
        train(during=at(4, lambda run: [os.kill(os.getpid(), number) for _ in range(2)]))
    assert (summary("a")["status"], saved_steps()) == ("stopped", [5])
    assert signal.getsignal(number) == before


def test_time_limits(monkeypatch):
    train("run.max_minutes=1e-9")
    assert (summary("a")["status"], saved_steps()) == ("stopped", [1])
    monkeypatch.setattr(checkpointer, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    train()
    assert saved_steps() == [11, 12]


def test_every():
    fired = []
    train(during=lambda run, step: fired.append((run.every(5), run.every(None), run.every(4, last=False))))
    assert [[step + 1 for step, row in enumerate(fired) if row[k]] for k in range(3)] == [[5, 10, 12], [12], [4, 8]]


def test_saved_settings_apply_and_method_changes_need_permission():
    train("lr=0.02", "run.stop_at_step=2")
    with pytest.raises(InputError, match=r"lr: 0.02 -> 0.5\n  steps: 12 -> 20"):
        train("lr=0.5", "steps=20")
    assert summary("a")["status"] == "stopped"
    train("run.stop_at_step=4", "microbatch_size=2", "run.precision=bf16")
    assert metric_rows("a")[-1]["lr"] == pytest.approx(0.02)
    train("lr=0.5", "run.allow_changes=true")
    assert metric_rows("a")[-1]["lr"] == 0.5


def test_other_data_is_refused():
    train("run.stop_at_step=2", facts={"classes": ("a", "b")})
    train("run.stop_at_step=3", facts={"classes": ("a", "b")})
    with pytest.raises(InputError, match="the data's classes"):
        train(facts={"classes": ("a", "c")})


def test_resume_latest_and_branching():
    train("run.dir=null", "run.checkpoint_every=2", "run.stop_at_step=4")
    train("run.dir=null", "run.resume=latest", "run.keep_last=9")
    (folder,) = Path("runs/test_run").iterdir()
    early = f"run.resume={store.checkpoint_path(folder, 4)}"
    with pytest.raises(InputError, match="branch off"):
        train("run.dir=null", early)
    train(early)
    assert_identical(weights("a"), weights(folder))
    assert [row["step"] for row in metric_rows("a")] == [2, 4, 6, 8, 10, 12]


def test_pruning_keeps_the_newest_and_the_best_across_a_resume():
    def report(run, step):
        if run.every(2):
            run.report(error=abs(step - 3.5))

    train("run.keep_best=2", "run.keep_last=1", "run.stop_at_step=7", during=report)
    train(during=report)
    assert saved_steps() == [4, 6, 12]


def test_an_old_checkpoint_is_read_once_to_verify_it_until_it_changes(monkeypatch):
    train("run.stop_at_step=4")
    checkpoint, read, checksum, later = store.newest_checkpoint(Path("a")), [], store.file_checksum, time.time() + 10
    monkeypatch.setattr(store, "file_checksum", lambda path: read.append(path) or checksum(path))
    monkeypatch.setattr(store, "time", SimpleNamespace(time=lambda: later, monotonic=lambda: 0))
    assert not store.find_damage(checkpoint) and not store.find_damage(checkpoint)
    assert len(read) == len(set(read)) > 0
    before = (file := checkpoint / "optimizer.bin").stat()
    time.sleep(0.02)  # a file system's clock is coarse
    file.write_bytes(bytes(before.st_size))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "optimizer.bin does not match" in store.find_damage(checkpoint)


def test_a_damaged_checkpoint_gives_way_to_the_one_before():
    train("run.dir=straight")
    train("run.checkpoint_every=4", "run.stop_at_step=8")
    Path("a/checkpoints/step-00000008/optimizer.bin").write_bytes(b"cut")
    train()
    assert "optimizer.bin does not match its checksum" in Path("a/train.log").read_text()
    assert_identical(weights("a"), weights("straight"))


def test_a_failure_while_saving_keeps_the_last_checkpoint(monkeypatch):
    train("run.keep_last=1", "run.stop_at_step=4")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(saving, "save_weights", lambda *arguments: crash(None))
        train()
    assert saved_steps() == [4]
    train()
    assert saved_steps() == [12]


def test_a_newer_format_is_refused():
    train("run.stop_at_step=2")
    manifest = Path("a/checkpoints/step-00000002/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        train()


def test_a_non_finite_term_is_named_and_not_saved():
    with pytest.raises(FloatingPointError, match="step 6: extra"):
        train("run.checkpoint_every=4", during=lambda run, step: run.log(extra=math.nan if step >= 5 else 0))
    assert (summary("a")["status"], saved_steps()) == ("failed", [4])


def test_folders_that_are_in_use_or_not_ours_are_refused():
    with pytest.raises(InputError, match="Another run is writing"):
        train(during=lambda run, step: train())
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("precious")
    with pytest.raises(InputError, match=r"config\.yaml would be lost"):
        train("run.dir=mine")
    with pytest.raises(InputError, match="Did you mean tensorboard"):
        train("run.trackers=[tensorbord]")


def test_init_from():
    source = train()
    words = ("run.init_from=a", "lr=0", "steps=1", "run.seed=1", "outputs=3")
    with pytest.raises(InputError, match=r"of another shape: 3\.bias, 3\.weight"):
        train("run.dir=b", *words)
    for folder, way in (("b", "run.init_skip=[3.*]"), ("c", "run.init_strict=false")):
        assert_identical(train(f"run.dir={folder}", way, *words)[0].weight, source[0].weight)
    assert "skipped: 3.bias, 3.weight" in Path("b/train.log").read_text()


def test_load_trained_takes_a_stopped_runs_weights():
    stopped = train("run.stop_at_step=5")
    cfg = load_config(Config, ["run.dir=a"])
    model = build_model(cfg)
    assert load_trained(model, cfg) == 5
    assert_identical(model.state_dict(), stopped.state_dict())
    with pytest.raises(InputError, match="no trained weights"):
        load_trained(model, Config(run={"dir": "nowhere"}))


def test_a_signal_abandons_an_interruptible_block_and_the_step_is_saved():
    def preview(run):
        with run.interruptible():
            os.kill(os.getpid(), signal.SIGTERM)
            crash(run)

    with pytest.raises(SystemExit):
        train(during=at(4, preview))
    assert (summary("a")["status"], saved_steps()) == ("stopped", [5])


@pytest.mark.parametrize(("signal_at", "expected"), [(4, [5, 8, 12]), (12, [4, 8, 12])])
def test_an_evaluation_that_meets_a_stop_still_happens(signal_at, expected):
    evaluated = []

    def evaluate(run, step):
        if run.every(4):
            with run.interruptible():
                if step + 1 == signal_at:
                    os.kill(os.getpid(), signal.SIGTERM)
                evaluated.append(step + 1)

    with pytest.raises(SystemExit):
        train(during=evaluate)
    train(during=evaluate)
    assert evaluated == expected


def test_a_run_that_finishes_removes_the_weights_of_an_earlier_failure():
    with pytest.raises(RuntimeError, match="crash"):
        train(during=at(4, crash))
    assert Path("a/rescue/model.safetensors").is_file()
    train()
    assert not Path("a/rescue").exists()


def test_a_best_checkpoint_that_is_not_the_last_is_reported_with_its_results():
    train("run.keep_best=1", during=lambda run, step: run.every(4) and run.report(error=abs(step - 6.75)))
    assert summary("a")["metrics"]["error"] == 4.25
    assert summary("a")["best"] == {"step": 8, "metrics": {"error": 0.25}}
    assert "step 8: error 0.25" in Path("a/train.log").read_text().partition("Finished")[2]
    assert "step 8: error 0.25." in " ".join(Path("a/report.html").read_text().split())


def test_user_signals_save_and_print_stacks_and_the_run_goes_on(capfd):
    def send(run, step):
        if step in (2, 4):
            os.kill(os.getpid(), signal.SIGUSR1 if step == 2 else signal.SIGUSR2)

    before = signal.getsignal(signal.SIGUSR1)
    train("run.keep_last=9", during=send)
    assert [path.name for path in sorted(Path("a/checkpoints").glob("step-*"))] == ["step-00000003", "step-00000012"]
    assert "in send" in capfd.readouterr().err and signal.getsignal(signal.SIGUSR1) == before


def test_a_preview_reaches_tensorboard():
    Image.new("RGB", (7, 5)).save("p.png")
    train("run.trackers=[tensorboard]", during=lambda run, step: run.show(Path("p.png" if step == 3 else "absent.png")))
    events = EventAccumulator(str(next(Path("a/trackers").iterdir()))).Reload()
    assert [(image.step, image.width, image.height) for image in events.Images("preview")] == [(4, 7, 5)]


def test_a_signal_after_the_loop_ends_the_run_at_once_as_stopped():
    with pytest.raises(SystemExit):
        train(after=lambda run: [os.kill(os.getpid(), signal.SIGTERM), crash(run)])
    assert (summary("a")["status"], saved_steps()) == ("stopped", [12])


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
@pytest.mark.parametrize("moment", ["write_weights", "finished"])
def test_a_signal_during_the_last_writes_lets_them_end_and_is_not_lost(monkeypatch, number, raised, moment):
    write = getattr(Journal, moment)
    monkeypatch.setattr(Journal, moment, lambda *arguments: [os.kill(os.getpid(), number), write(*arguments)])
    with pytest.raises(raised):
        train()
    assert summary("a")["step"] == 12 and weights("a")


def test_break_finishes_early_with_everything_saved(accelerator):
    model = accelerator.prepare(nn.Linear(1, 1))
    with Run(Config(run={"dir": "a"}), accelerator, model) as run:
        for step in run.steps():
            run.log(count=step)
            if step == 2:
                break
    assert (summary("a")["status"], saved_steps(), metric_rows("a")[-1]["count"]) == ("finished", [3], 1)
    assert_identical(weights("a"), dict(model.state_dict()))


def test_a_resume_on_another_number_of_samples_is_refused(monkeypatch):
    words = ["run.dir=a", "run.trackers=[]", "steps=4"]
    template.train(load_config(template.Config, [*words, "run.stop_at_step=2"]))
    make_spirals = template.make_spirals
    monkeypatch.setattr(template, "make_spirals", lambda count, seed: make_spirals(count - 1, seed))
    with pytest.raises(InputError, match="training samples: 6000 -> 5999"):
        template.train(load_config(template.Config, words))


def test_repeating_a_run_that_ended_with_a_break_trains_no_further(accelerator):
    model, seen = accelerator.prepare(nn.Linear(1, 1)), []
    for _ in range(2):
        with Run(Config(run={"dir": "a"}), accelerator, model) as run:
            for step in run.steps():
                seen.append(step)
                if step == 1:
                    break
    assert seen == [0, 1] and (summary("a")["status"], summary("a")["step"]) == ("finished", 2)


def test_a_checkpoint_that_is_saved_while_the_lock_is_awaited_is_resumed(monkeypatch):
    train("run.stop_at_step=2")
    lock_folder = run_folder.lock_folder

    def after_another_run(folder):
        monkeypatch.setattr(run_folder, "lock_folder", lock_folder)
        train("run.stop_at_step=4")
        return lock_folder(folder)

    monkeypatch.setattr(run_folder, "lock_folder", after_another_run)
    train("run.stop_at_step=5")
    assert saved_steps() == [4, 5] and not list(Path("a").rglob("damaged*"))


def test_what_a_checkpoint_could_not_hold_is_refused_at_the_start(accelerator):
    with pytest.raises(InputError, match="No checkpoint would hold weight"):
        Run(Config(), accelerator, nn.Linear(1, 1))
    with pytest.raises(InputError, match="cannot save its state or facts"):
        train(facts={"folder": Path()})


def test_weights_whose_checkpoints_were_deleted_are_not_overwritten():
    train()
    shutil.rmtree("a/checkpoints")
    with pytest.raises(InputError, match="holds trained weights but no checkpoint"):
        train()


def test_a_resume_says_what_it_passed_over_and_keeps_an_earlier_source():
    train("run.stop_at_step=2")
    train("run.dir=b", "run.stop_at_step=3")
    Path("b/recipe.py").write_text("# before an edit")
    train("run.dir=b", "run.resume=a")
    assert "run.resume=a is not used" in Path("b/train.log").read_text()
    assert Path("b/recipe-until-step-3.py").read_text() == "# before an edit"


def test_an_altered_manifest_counts_as_damage():
    train("run.checkpoint_every=4", "run.stop_at_step=8")
    manifest = Path("a/checkpoints/step-00000008/manifest.json")
    manifest.write_text(manifest.read_text().replace('"step": 8', '"step": 9'))
    train("run.stop_at_step=5")
    assert "manifest.json does not match" in Path("a/train.log").read_text() and saved_steps() == [4, 5]
    assert Path("a/checkpoints/damaged-step-00000008/optimizer.bin").is_file()


def test_weights_that_are_not_finite_reach_no_checkpoint():
    with pytest.raises(FloatingPointError, match=r"3\.bias is not finite after step 8"):
        train("run.checkpoint_every=4", during=at(7, lambda run: run._contents.model[3].bias.data.fill_(math.inf)))
    assert saved_steps() == [4]


def test_a_compiled_model_with_tied_weights_resumes_twice(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(compile_without_kernels, torch.compile))
    train("run.dir=straight")
    for words in (["run.stop_at_step=4"], ["run.stop_at_step=8"], []):
        train("run.compile=true", *words)
    assert_identical(weights("a"), weights("straight"))


def compile_without_kernels(compile, model, **options):
    """The wrapper, whose prefix on the weights' names is the trap, without the minutes of code generation."""
    assert options["backend"] == "inductor"
    return compile(model, backend="eager")


def test_a_list_valued_setting_reaches_tensorboard():
    train("run.trackers=[tensorboard]", "run.init_skip=[a,b]")
    (text,) = EventAccumulator("a/trackers/test_run").Reload().Tensors("config/text_summary")
    assert 'run.init_skip=["a", "b"]' in text.tensor_proto.string_val[0].decode()
