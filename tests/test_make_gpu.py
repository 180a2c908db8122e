"""The plumbing of `make gpu`, with stand-ins for the checks that need one."""

import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks import gpu
from tests.helpers import ROOT


def run(seconds=60, **programs):
    passed = gpu.run_all({name: ["-S", "-c", code] for name, code in programs.items()}, Path.cwd(), seconds)
    return passed, [line.rpartition(",")[0] for line in Path("summary.txt").read_text().splitlines()]


@pytest.mark.skipif(not shutil.which("make"), reason="no make")
def test_an_existing_environment_is_used_as_it_is():
    def commands(*words):
        make = ["make", "--dry-run", "--always-make", "gpu", *words]
        return subprocess.check_output(make, cwd=ROOT, text=True, env={"PATH": str(Path(shutil.which("make")).parent)})

    assert "pip install" in commands()
    assert commands("BIN=/some/bin", "OUT=a b").splitlines() == ['/some/bin/python benchmarks/gpu.py "a b"']


def test_a_failure_does_not_stop_the_next_check():
    assert run(a="raise SystemExit(3)", b="print('7 ms')") == (False, ["a: FAILED with status 3", "b: passed"])
    assert "7 ms" in Path("log.txt").read_text()


def test_a_check_that_hangs_is_ended_with_its_children():
    assert run(0.5, a="import os, time; os.fork(); time.sleep(600)") == (False, ["a: TIMED OUT"])


def test_a_figure_is_on_disk_while_its_check_still_runs():
    wait = f"import time\nprint(6 * 7)\nwhile '42' not in open({str(Path.cwd() / 'log.txt')!r}).read(): time.sleep(.01)"
    assert run(10, a=wait) == (True, ["a: passed"])


def test_the_recipes_are_found_within_the_package_without_an_installation():
    gpu.link_package(Path.cwd())
    assert all(Path("toolkit", name).is_file() for name in ("__init__.py", "recipes/ndsdf.py", "configs/__init__.py"))


def test_each_check_names_files_that_exist():
    for arguments in gpu.checks(Path("out")).values():
        files = [word for word in arguments if word.endswith(".py")]
        assert files and all((ROOT / file).is_file() for file in files)
