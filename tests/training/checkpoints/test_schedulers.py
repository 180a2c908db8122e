"""A resumed run continues torch's schedulers, wherever the recipe keeps them."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from timm.scheduler import CosineLRScheduler
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR
from torch.utils.data import DataLoader

from tests.helpers import assert_identical
from toolkit import RecipeConfig, Run, StepLoader, guarded_step, load_config, make_accelerator
from toolkit.common.files import file_checksum
from toolkit.training.checkpoints import store

SCHEDULERS = {
    "LambdaLR": lambda o, cfg: lr.LambdaLR(o, lambda step: 1 - step / (cfg.steps + 1)),
    "LambdaLR in NumPy": lambda o, cfg: lr.LambdaLR(o, lambda step: np.cos(step / cfg.steps)),
    "MultiplicativeLR": lambda o, cfg: lr.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o, cfg: lr.StepLR(o, 2),
    "MultiStepLR": lambda o, cfg: lr.MultiStepLR(o, [2, 4]),
    "ConstantLR": lambda o, cfg: lr.ConstantLR(o, total_iters=7),
    "LinearLR": lambda o, cfg: lr.LinearLR(o, total_iters=7),
    "ExponentialLR": lambda o, cfg: lr.ExponentialLR(o, 0.8),
    "PolynomialLR": lambda o, cfg: lr.PolynomialLR(o, cfg.steps, 2),
    "CosineAnnealingLR": lambda o, cfg: lr.CosineAnnealingLR(o, cfg.steps, 1e-4),
    "CosineAnnealingWarmRestarts": lambda o, cfg: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o, cfg: lr.CyclicLR(o, cfg.lr / 10, cfg.lr, 2, mode="triangular2"),
    "OneCycleLR": lambda o, cfg: lr.OneCycleLR(o, cfg.lr, cfg.steps + 1),
    "SequentialLR": lambda o, cfg: lr.SequentialLR(o, [lr.LinearLR(o), lr.MultiStepLR(o, [1])], [7]),
    "ChainedScheduler": lambda o, cfg: lr.ChainedScheduler([lr.LinearLR(o), lr.ExponentialLR(o, 0.9)]),
    "ReduceLROnPlateau": lambda o, cfg: lr.ReduceLROnPlateau(o, factor=0.5, patience=2),
    "SWALR": lambda o, cfg: SWALR(o, cfg.lr / 10, 8),
}


class Config(RecipeConfig):
    steps: int = 10
    lr: float = 0.01
    weight_decay: float = 0.1


def train(make_scheduler, *words, kept="state", as_rate=float):
    """The weights, and the rate and decay of each step that ran."""
    cfg = load_config(Config, ["run.trackers=[]", *words])
    accelerator, network, used = make_accelerator(cfg.run), nn.Linear(2, 1), {}
    optimizer = torch.optim.AdamW(network.parameters(), as_rate(cfg.lr), weight_decay=cfg.weight_decay, fused=True)
    if kept == "prepared":
        model, optimizer, scheduler = accelerator.prepare(network, optimizer, make_scheduler(optimizer, cfg))
    else:
        model, optimizer = accelerator.prepare(network, optimizer)
        scheduler = make_scheduler(optimizer, cfg)
    with Run(cfg, accelerator, network, state={"scheduler": scheduler} if kept == "state" and scheduler else {}) as run:
        for step in run.steps():
            group = optimizer.param_groups[0]
            used[step] = float(group["lr"]), group["weight_decay"]
            optimizer.zero_grad()
            accelerator.backward(model(torch.randn(4, 2)).square().mean())
            guarded_step(optimizer, accelerator)
            inner = getattr(scheduler, "scheduler", scheduler)
            if scheduler is None:
                group["lr"] *= 0.5
            elif isinstance(inner, lr.ReduceLROnPlateau | CosineLRScheduler):
                scheduler.step(step + 1)  # as a loss, it only rises
            else:
                scheduler.step()
    return network.state_dict(), used


def from_step_5(used):
    return {step: pytest.approx(values, rel=1e-6) for step, values in used.items() if step >= 5}


def test_the_list_has_all_of_torchs_schedulers():
    shipped = {name for name in lr.__all__ if inspect.isclass(getattr(lr, name))} - {"LRScheduler"}
    assert shipped <= SCHEDULERS.keys()


@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize("kept", ["state", "prepared"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_resumes_exactly(name, kept):
    weights, used = train(SCHEDULERS[name], "run.dir=straight", kept=kept)
    train(SCHEDULERS[name], "run.dir=a", "run.stop_at_step=5", kept=kept)
    resumed_weights, resumed = train(SCHEDULERS[name], "run.dir=a", kept=kept)
    assert resumed == {step: used[step] for step in range(5, 10)}
    assert_identical(resumed_weights, weights)


OTHERS = {"by hand": lambda o, cfg: None, "timm": lambda o, cfg: CosineLRScheduler(o, 14)}


@pytest.mark.parametrize("name", [*SCHEDULERS, *OTHERS])
def test_allowed_changes_give_the_schedule_of_a_run_that_had_them_from_the_start(name):
    make, changes = (SCHEDULERS | OTHERS)[name], ["lr=0.03", "steps=14", "weight_decay=0.2"]
    _, expected = train(make, "run.dir=straight", *changes)
    train(make, "run.dir=a", "run.stop_at_step=5")
    _, first = train(make, "run.dir=a", "run.stop_at_step=8", "run.allow_changes=true", *changes)
    assert first | train(make, "run.dir=a")[1] == from_step_5(expected)


def test_a_rate_that_is_a_tensor_resumes():
    make = SCHEDULERS["MultiStepLR"]
    train(make, "run.dir=a", "run.stop_at_step=3", as_rate=torch.tensor)
    _, used = train(make, "run.dir=a", as_rate=torch.tensor)
    assert [rate for rate, _ in used.values()] == pytest.approx([1e-3] + [1e-4] * 6)


@pytest.mark.parametrize(("name", "words"), [("SequentialLR", []), ("ReduceLROnPlateau", []), ("StepLR", ["lr=0.03"])])
def test_a_checkpoint_as_the_first_release_wrote_it_resumes_its_scheduler(name, words):
    _, expected = train(SCHEDULERS[name], "run.dir=straight", *words)
    train(SCHEDULERS[name], "run.dir=a", "run.stop_at_step=5")
    (checkpoint,) = store.list_checkpoints(Path("a"))
    (state := checkpoint / "state.json").write_text(state.read_text().replace('"counter"', '"dict"'))
    manifest = store.read_manifest(checkpoint)
    del manifest["optimizers"]
    manifest["sha256"]["state.json"] = file_checksum(state)
    store._write_manifest(checkpoint, manifest)
    assert train(SCHEDULERS[name], "run.dir=a", "run.allow_changes=true", *words)[1] == from_step_5(expected)


def test_a_notebook_may_enter_its_run_again_with_the_same_objects():
    accelerator, network, rates = make_accelerator(Config().run), nn.Linear(2, 1), []
    _, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters(), 1.0))
    scheduler = lr.ExponentialLR(optimizer, 0.5)
    for stop in (3, 6, None):
        cfg = Config(run={"dir": "a", "stop_at_step": stop, "trackers": []})
        with Run(cfg, accelerator, network, state={"scheduler": scheduler}) as run:
            for _ in run.steps():
                rates.append(optimizer.param_groups[0]["lr"])
                guarded_step(optimizer, accelerator)
                scheduler.step()
    assert rates == [0.5**step for step in range(10)]
    assert json.loads(store.read_manifest(Path("a/checkpoints/step-00000010"))["optimizers"][0][0]["lr"]) == 1


@pytest.mark.parametrize("kept", ["state", "prepared", "nowhere"])
def test_a_scheduler_that_no_checkpoint_holds_is_named(kept, capsys):
    train(SCHEDULERS["StepLR"], "run.dir=a", kept=kept)
    assert ("no checkpoint holds an optimizer's scheduler" in capsys.readouterr().out) == (kept == "nowhere")


@pytest.mark.parametrize("use", ["training", "validation"])
def test_training_on_a_prepared_loader_draws_a_warning(use):
    cfg = Config(steps=3, batch_size=2, run={"dir": "a", "trackers": []})
    accelerator, points = make_accelerator(cfg.run), torch.randn(8, 2)
    network, prepared = accelerator.prepare(nn.Linear(2, 1), DataLoader(points, 2))
    batches, loader = iter(prepared), StepLoader(points, accelerator, cfg)
    with Run(cfg, accelerator, network) as run:
        for step in run.steps():
            network(next(batches) if use == "training" else loader.batch(step).data)
            if use == "validation" and run.every(1):
                network(next(iter(prepared)))
    assert Path("a/train.log").read_text().count("prepared DataLoader") == (use == "training")
