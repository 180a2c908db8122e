"""A resume on a dataset of another length, wherever its loader is built."""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.helpers import summary
from toolkit import InputError, RecipeConfig, Run, StepLoader, make_accelerator
from toolkit.training.checkpoints import store


def train(place, length, weights=None, **settings):
    cfg = RecipeConfig(steps=6, batch_size=2, run={"dir": "a", "trackers": ()} | settings)
    accelerator = make_accelerator(cfg.run)
    model, loaders = accelerator.prepare(nn.Linear(1, 1)), []

    def reach(here):
        if here == place and not loaders:
            loaders.append(StepLoader(torch.arange(length), accelerator, cfg, weights=weights))

    reach("before Run")
    run = Run(cfg, accelerator, model)
    reach("before the block")
    with run:
        reach("in the block")
        for step in run.steps():
            reach("in the loop")
            loaders[0].batch(step)


@pytest.mark.parametrize("place", ["before Run", "before the block", "in the block"])
def test_another_length_is_refused_unless_it_is_allowed(place):
    train(place, 10, stop_at_step=2)
    with pytest.raises(InputError, match="the number of training samples: 10 -> 11"):
        train(place, 11)
    train(place, 10, stop_at_step=3)
    train(place, 11, stop_at_step=4, allow_changes=True)
    with pytest.raises(InputError, match="11 -> 10"):
        train(place, 10)
    train(place, 11)
    assert summary("a")["status"] == "finished" and "warning" not in Path("a/train.log").read_text()


def test_other_weights_are_refused_unless_they_are_allowed():
    train("before Run", 3, [1, 2, 3], stop_at_step=2)
    for other in ([3, 2, 1], None):
        with pytest.raises(InputError, match="the weights by which samples are drawn"):
            train("before Run", 3, other)
    train("before Run", 3, [2, 4, 6], stop_at_step=3)
    train("before Run", 3, allow_changes=True)
    assert "changed the weights" in Path("a/train.log").read_text()


def test_a_loader_from_inside_the_loop_draws_a_warning(capsys):
    train("in the loop", 10, stop_at_step=2)
    train("in the loop", 10, stop_at_step=4)
    assert "warning" not in capsys.readouterr().out
    train("in the loop", 11)
    assert "the number of training samples: 10 -> 11" in capsys.readouterr().out


def test_a_released_checkpoint_that_knows_no_later_loader_resumes():
    train("in the block", 10, stop_at_step=2)
    checkpoint = store.newest_checkpoint(Path("a"))
    manifest = store.read_manifest(checkpoint)
    del manifest["later samples"]
    store._write_manifest(checkpoint, manifest)
    train("in the block", 10)
    assert summary("a")["status"] == "finished"


def test_an_accelerator_with_a_loader_can_still_be_pickled(accelerator):
    loader = StepLoader(torch.arange(4), accelerator, RecipeConfig(batch_size=2))
    loader.batch(0)
    assert pickle.loads(pickle.dumps(accelerator)).device == accelerator.device
