"""Runs recipes/ndsdf.py of the current folder with the given words, 50 steps for each line of its input.

It prints their mean milliseconds, and leaves at the end of the input.
"""

import itertools
import os
import runpy
import sys
import time
from collections.abc import Iterator
from unittest.mock import patch

import toolkit

BLOCK = 50  # steps; the sampler's refresh interval
RESULT = "result:"


def paced(run: toolkit.Run) -> Iterator[int]:
    steps = all_steps(run)
    for _ in sys.stdin:
        started = time.perf_counter()
        yield from itertools.islice(steps, BLOCK)
        print(RESULT, 1e3 * (time.perf_counter() - started) / BLOCK, flush=True)
    os._exit(0)


if __name__ == "__main__":
    all_steps, sys.argv[0] = toolkit.Run.steps, "recipes/ndsdf.py"
    with patch.object(toolkit.Run, "steps", paced):
        runpy.run_path(sys.argv[0], run_name="__main__")
