"""One run to a folder, with and without `flock`."""

import errno
import fcntl
import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from recipes import template
from tests.helpers import forked, has_logged, summary, wait_until
from toolkit import InputError
from toolkit.commands.ranks import Ranks
from toolkit.common import locks
from toolkit.training.step.loading.workers import loader_options


def train():
    template.train(template.Config(steps=2, width=4, run={"dir": "a", "trackers": []}))


@pytest.fixture(params=["ENOLCK", "ENOSYS", "EOPNOTSUPP"])
def no_flock(request, monkeypatch):
    def flock(*arguments):
        raise OSError(getattr(errno, request.param), request.param)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(locks, "_SECONDS_TO_SETTLE", 0)


def leave_owner(age, **changes):
    """As a run does that is killed."""
    Path("a").mkdir(exist_ok=True)
    with locks.FolderLock(Path("a")):
        owner = json.loads(Path("a/.owner").read_text())
    Path("a/.owner").write_text(json.dumps(owner | changes))
    os.utime("a/.owner", (time.time() - age,) * 2)


def test_without_flock_a_run_starts_over_an_old_marker_and_a_second_is_refused(no_flock):
    Path("a").mkdir()
    Path("a/.lock").write_text("1102\nnode17\n")
    with locks.FolderLock(Path("a")), pytest.raises(InputError, match=f"Another run .*process {os.getpid()} on"):
        train()
    train()
    assert summary("a")["status"] == "finished" and not Path("a/.owner").exists()


@pytest.mark.parametrize("no_flock", ["ENOLCK"], indirect=True)
def test_a_dead_holder_is_succeeded(no_flock, monkeypatch, capsys):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3600)
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as dead:
        pass
    for age, changes in ((0, {"process": dead.pid}), (86400, {"host": "node17"})):
        leave_owner(age, **changes)
        locks.FolderLock(Path("a")).release()
    assert not capsys.readouterr().out
    leave_owner(3598, host="node17")
    locks.FolderLock(Path("a")).release()
    assert "node17 last held a. Waiting" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("host", "age", "starts"), [("node17", 86400, True), ("node17", 1, False), (None, 86400, False)]
)
def test_a_flock_that_the_file_server_keeps_is_broken_only_for_a_silent_other_machine(host, age, starts, monkeypatch):
    monkeypatch.setattr(locks, "_SECONDS_FOR_WORKERS", 0)
    leave_owner(age, **({"host": host} if host else {}))
    with Path("a/.lock").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        if starts:
            train()
            assert summary("a")["status"] == "finished"
        else:
            with pytest.raises(InputError, match="Another run is writing"):
                train()


def test_a_run_that_was_succeeded_ends_without_writing():
    with forked("tests/training/hazard_recipe.py", "run.dir=a", "steps=9999", "pause_seconds=0.05") as (ranks, log):
        wait_until(lambda: has_logged("a"), log.read_text)
        Path("a/.owner").write_text(json.dumps(json.loads(Path("a/.owner").read_text()) | {"host": "node17"}))
        assert ranks.wait(60) == [2] and "on node17 has taken over" in log.read_text()
    assert summary("a")["status"] == "running" and not Path("a/checkpoints").exists()


def die_before_the_worker_starts():
    def work():
        wait_until(lambda: os.getppid() != rank)
        loader_options(1, torch.device("cpu"))["worker_init_fn"](0)
        time.sleep(10)

    rank, _lock = os.getpid(), locks.FolderLock(Path("a"))
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.Process(target=work).start()
    Path("started").touch()
    os._exit(0)


def test_a_worker_that_starts_as_an_orphan_frees_the_lock():
    Path("a").mkdir()
    with Ranks(die_before_the_worker_starts, 1, Path("log"), "forkserver"):
        wait_until(Path("started").exists)
    locks.FolderLock(Path("a")).release()
