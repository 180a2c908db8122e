import pytest
import torch

from recipes import template
from tests.helpers import fork, metric_rows, summary, weights

SCRIPT = "recipes/template.py"


def test_it_learns_the_spirals():
    template.train(template.Config(run={"dir": "a"}))
    assert summary("a")["metrics"]["val_accuracy"] > 0.98


@pytest.mark.parametrize("change", [{"jitter": 0}, {"lr": 0.1}, {"warmup_steps": 0}, {"batch_size": 8}])
def test_settings_act(change):
    a, b = (template.train(template.Config(steps=3, **settings)) for settings in ({}, change))
    assert not torch.equal(a[0].weight, b[0].weight)


def test_two_processes_with_microbatches_agree_with_one():
    template.train(template.Config(steps=20, run={"dir": "one"}))
    fork(SCRIPT, "steps=20", "microbatch_size=16", "run.dir=two", processes=2)
    assert summary("two")["processes"] == 2
    torch.testing.assert_close(weights("two"), weights("one"))
    assert metric_rows("two")[0]["loss"] == pytest.approx(metric_rows("one")[0]["loss"], rel=1e-5)
