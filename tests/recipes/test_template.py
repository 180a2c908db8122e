import os
import signal

import pytest
import torch

from recipes import template
from tests.helpers import assert_identical, interrupt, launch, metric_rows, summary, weights

SCRIPT = "recipes/template.py"


def test_it_learns_the_spirals():
    template.train(template.Config(run={"dir": "a"}))
    assert summary("a")["metrics"]["accuracy"] > 0.98


@pytest.mark.parametrize("change", [{"jitter": 0}, {"lr": 0.1}, {"warmup_steps": 0}, {"batch_size": 8}])
def test_settings_act(change):
    a, b = (template.train(template.Config(steps=3, **settings)) for settings in ({}, change))
    assert not torch.equal(a[0].weight, b[0].weight)


@pytest.mark.parametrize(
    ("processes", "launcher"),
    [(1, "accelerate"), pytest.param(2, "accelerate", marks=pytest.mark.slow), (3, "torchrun")],
)
def test_sigterm_then_resume_equals_an_uninterrupted_run(processes, launcher):
    words = (SCRIPT, f"steps={1500 if processes == 1 else 400}", "batch_size=48", "run.log_every=5")
    options = {"processes": processes, "launcher": launcher}
    launch(*words, "run.dir=straight", **options)
    output = interrupt("a", lambda process: process.terminate(), *words, "run.dir=a", **options)
    assert (summary("a")["status"], summary("a")["processes"]) == ("stopped", processes)
    assert 0 < summary("a")["step"] < summary("straight")["step"] and "run.resume=" in output
    launch(SCRIPT, "run.resume=a", **options)
    assert_identical(weights("a"), weights("straight"))
    steps = [row["step"] for row in metric_rows("a")]
    assert steps == sorted(set(steps))


def test_two_processes_with_microbatches_agree_with_one():
    template.train(template.Config(steps=20, run={"dir": "one"}))
    launch(SCRIPT, "steps=20", "microbatch_size=16", "run.dir=two", processes=2)
    assert summary("two")["processes"] == 2
    torch.testing.assert_close(weights("two"), weights("one"))
    assert metric_rows("two")[0]["loss"] == pytest.approx(metric_rows("one")[0]["loss"], rel=1e-5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_process_group_saves_with_workers_alive(number, tmp_path):
    script = tmp_path / "with_workers.py"
    script.write_text(
        "from recipes import template\n"
        "make = template.make_spirals\n"
        "template.make_spirals = lambda count, seed: make(count, seed) if seed else list(make(count, seed))\n"
        "template.main(template.train)\n"
    )
    words = (script, "steps=100000", "run.workers=2", "run.dir=a", "run.log_every=5")
    output = interrupt("a", lambda process: os.killpg(process.pid, number), *words)
    assert summary("a")["status"] == "stopped", output
    assert (tmp_path / f"a/checkpoints/step-{summary('a')['step']:08d}/manifest.json").is_file()
