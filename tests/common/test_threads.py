import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import threadpoolctl

from tests.helpers import environment, fork, wait_until
from toolkit.common import idle_threads, progress_bars
from toolkit.common.numba_cache import helper
from toolkit.common.numba_parallel import in_parallel
from toolkit.common.numba_threads import match_torch_threads
from toolkit.images.threads import read_ahead

several_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core")

# A thread that sleeps between two operations gives up its core each time, and one that spins does not.
SLEEPS = """
import resource, threading, time, torch, toolkit
from toolkit.common import idle_threads
idle_threads._load_of_others = lambda cores: (time.sleep(0.1), load)[1]
load, values = 0, torch.ones(2**18)
toolkit.make_accelerator(toolkit.RunSettings(threads=2))
for load in (0, 1000, 0):
    while any("parked" in thread.name for thread in threading.enumerate()) != bool(load):
        time.sleep(0.01)
    time.sleep(0.1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(100):
        values.add_(1), sum(range(5000))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)
"""


def python(code, **variables):
    own = {name: value for name, value in environment().items() if name != "OMP_WAIT_POLICY"}
    return subprocess.check_output([sys.executable, "-c", code], env=own | variables, text=True, timeout=200)


@several_cores
def test_idle_threads_sleep_only_while_other_programs_are_busy():
    free, busy, free_again = map(int, python(SLEEPS).split())
    assert busy > max(free, free_again) + 40


def test_the_load_of_others_leaves_out_this_process_and_other_cores(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic, clock.process_time = lambda: clock.now, lambda: 0.5 * clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)

    def cpu_times(percpu):
        return [SimpleNamespace(user=load * clock.now, nice=0, system=0.1 * clock.now) for load in (0.9, 0.7, 0.2)]

    monkeypatch.setattr(idle_threads, "time", clock)
    monkeypatch.setattr(idle_threads, "psutil", SimpleNamespace(cpu_times=cpu_times))
    assert idle_threads._load_of_others({0, 2}) == pytest.approx(1.0 + 0.3 - 0.5)


def test_overlapping_read_aheads_give_blas_its_threads_back():
    with threadpoolctl.threadpool_limits(2, "blas"):
        list(zip(read_ahead(abs, range(3)), read_ahead(abs, range(3)), strict=True))
        assert {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"} == {2}


def test_a_users_own_wait_policy_is_left_alone(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    monkeypatch.setattr(idle_threads, "_start_watching", lambda _: pytest.fail("it is watched"))
    idle_threads.yield_to_other_programs()


@helper()
def _mark(index, count, marks, factor):
    marks[index] += count * factor + index


@numba.njit
def mark_all(count, *arguments):
    in_parallel(_mark, count, arguments)


def check_parallel_loops():
    match_torch_threads()
    for count in (0, 1, 2, 3, 101):
        mark_all(count, marks := np.zeros(count + 1), 0.5)
        assert marks.tolist() == [*(count / 2 + np.arange(count)), 0]


def test_a_parallel_loop_calls_each_task_once():
    check_parallel_loops()


def test_it_does_on_the_pool_that_numba_has_without_openmp():
    code = f"import numba, {__name__} as tests; tests.check_parallel_loops(); print(numba.threading_layer())"
    assert python(code, NUMBA_THREADING_LAYER="workqueue").split() == ["workqueue"]


def test_the_leader_has_the_threads_of_all_ranks_between_shared_tasks(tmp_path):
    (tmp_path / "lead.py").write_text(
        "import functools, torch, toolkit\n"
        "from toolkit.common.sharing import led_by_main_process\n"
        "def say(when, *_): print(when, torch.get_num_threads(), flush=True)\n"
        "accelerator = toolkit.make_accelerator(toolkit.RunSettings(threads=1))\n"
        "led_by_main_process(accelerator, lambda on_all: (on_all(functools.partial(say, 'shared')), say('alone')))\n"
        "say('after')\n"
    )
    log = fork(tmp_path / "lead.py", processes=2)
    assert [log.count(line) for line in ("shared 1", "alone 2", "after 1")] == [2, 1, 2]


def test_a_polled_bar_follows_a_call_that_reports_nothing(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    threads, shown = threading.active_count(), []
    with progress_bars.polled_bar(lambda: 3, "matching", 8):
        wait_until(lambda: shown.append(capsys.readouterr().out) or "3/8" in "".join(shown), seconds=20)
    assert threading.active_count() <= threads + 1  # tqdm's monitor may have started
