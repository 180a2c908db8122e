"""The shipped notebooks, and training in a real kernel."""

import os
import re
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
import psutil
import pytest
from filelock import FileLock
from jupyter_client import KernelManager
from nbclient import NotebookClient

from tests.helpers import ROOT, assert_identical, environment, fork, free_port, has_logged, summary, wait_until, weights

WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.fixture(autouse=True)
def own_kernel(monkeypatch, tmp_path):
    """This interpreter's, whatever kernels the user has installed."""
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def execute(name, steps):
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells), "clear the outputs before committing"
    cells[0].source, count = re.subn(r"STEPS = \d+", f"STEPS = {steps}", cells[0].source)
    assert count == 1
    NotebookClient(notebook, timeout=400).execute()
    shown = [output.data for cell in cells for output in cell.outputs if "data" in output]
    return cells, [data["text/html"] for data in shown if "text/html" in data], sum(WIDGET in data for data in shown)


def test_the_room_notebook():
    _, pages, bars = execute("room", 100)
    assert 4 <= bars < 30, "each of two runs has a bar for its steps, one for its colours, and one for any slow phase"
    plain, loaded, changed, mesh = pages
    followed = plain, changed  # each run's cell has one page, which ends as its last
    assert all(">finished" in page and "<iframe" not in page for page in followed)
    assert mesh.startswith("<iframe") and "<iframe" in loaded[1:]
    assert all("data:image/" in page and "<svg" in page for page in (*followed, loaded))
    assert summary("runs/room/manhattan")["metrics"]["manhattan"] > 0
    plain, changed = (weights(f"runs/room/{name}") for name in ("plain", "manhattan"))
    assert not plain["sdf.grid.table"].equal(changed["sdf.grid.table"])


def test_the_new_recipe_notebook_and_the_file_that_it_ends_with(monkeypatch):
    cells, pages, _ = execute("new_recipe", 600)
    assert summary("runs/painter")["metrics"]["val_psnr"] > 18 and "data:image/" in pages[-1]
    Path("painter.py").write_text("\n\n".join(cell.source for cell in cells[:3]))
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert fork("toolkit/__main__.py", "check", "painter.py").endswith("8 ok\n")


class Kernel:
    def __init__(self, manager):
        self.manager, self._client = manager, manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(60)

    def start(self, code):
        self._request = self._client.execute(code, stop_on_error=False)

    def result(self):
        """The name of the exception that the cell ended with, if any."""
        # A kernel that was slow to start has several of `wait_for_ready`'s requests to answer first.
        while (message := self._client.get_shell_msg(timeout=200))["parent_header"]["msg_id"] != self._request:
            pass
        self.reply = message["content"]
        return self.reply.get("ename")

    def run(self, code):
        self.start(code)
        assert self.result() is None, "\n".join(self.reply["traceback"])

    @property
    def children(self):
        return psutil.Process(self.manager.provisioner.pid).children(recursive=True)


@contextmanager
def kernel():
    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel(env=environment())
    started = Kernel(manager)
    try:
        started.run("import signal, threading\nfrom tests.training.hazard_recipe import Config, toolkit, train")
        yield started
    finally:
        started._client.stop_channels()
        manager.shutdown_kernel(now=True)


def cell(folder, pause=0, **run):
    return f"train(Config(steps=100, pause_seconds={pause}, run={ {'dir': folder, 'workers': 2} | run!r}))"


def test_interrupting_rerunning_and_changing_precision_need_no_restart():
    handlers = "[signal.getsignal(getattr(signal, 'SIG' + name)) for name in 'INT TERM HUP USR1 USR2'.split()]"
    with kernel() as notebook:
        notebook.run(f"before = {handlers}")

        def assert_nothing_is_left(folder):
            assert not notebook.children
            notebook.run(f"assert {handlers} == before and not signal.pthread_sigmask(signal.SIG_BLOCK, [])")
            with FileLock(f"{folder}/.lock", timeout=0):
                pass

        notebook.start(cell("a", pause=0.5))  # 50 s in which to interrupt it
        wait_until(lambda: has_logged("a"))
        assert len(notebook.children) == 2
        notebook.manager.interrupt_kernel()
        assert notebook.result() == "KeyboardInterrupt" and summary("a")["status"] == "stopped"
        assert Path(f"a/checkpoints/step-{summary('a')['step']:08d}").is_dir()
        assert_nothing_is_left("a")

        notebook.start(cell("b", pause=100))
        wait_until(Path("b/samples-0.txt").exists)
        notebook.manager.interrupt_kernel()
        time.sleep(3)  # two within a second count as one, and a busy kernel may handle the first late
        notebook.manager.interrupt_kernel()
        assert notebook.result() == "KeyboardInterrupt" and summary("b")["step"] == 0
        assert_nothing_is_left("b")

        for folder, precision in (("half", "bf16"), ("a", None), ("b", None)):
            notebook.run(cell(folder, precision=precision))
        assert_nothing_is_left("a")
    assert_identical(weights("a"), weights("b"))
    assert not weights("half")["0.weight"].equal(weights("a")["0.weight"])


def test_notebook_launcher_trains_on_two_processes():
    with kernel() as notebook:
        notebook.run(
            "from accelerate import notebook_launcher\n"
            "from recipes import template\n"
            "cfg = template.Config(steps=300, run={'dir': 'a'})\n"
            f"notebook_launcher(template.train, (cfg,), num_processes=2, use_port='{free_port()}')\n"
            "assert toolkit.load_run('a', template.build_model).summary['processes'] == 2"
        )
    assert summary("a")["metrics"]["val_accuracy"] > 0.9
