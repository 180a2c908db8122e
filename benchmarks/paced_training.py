"""Runs recipes/ndsdf.py of the current folder with the given words, 50 steps for each line of its input.

It prints their mean milliseconds. At the end of the input it prints the operators in a step, and leaves. Two versions
can so take turns on a machine whose speed drifts.
"""

import itertools
import os
import runpy
import sys
import time
from collections.abc import Iterator
from unittest.mock import patch

from operators import each_operator

import toolkit

BLOCK = 50  # steps; the sampler's refresh interval
RESULT = "result:"


def paced(run: toolkit.Run) -> Iterator[int]:
    steps = all_steps(run)
    for _ in itertools.chain(["the block that compiles"], sys.stdin):
        started = time.perf_counter()
        yield from itertools.islice(steps, BLOCK)
        print(RESULT, 1e3 * (time.perf_counter() - started) / BLOCK, flush=True)
    calls: list[None] = []
    with each_operator(lambda: calls.append(None)):
        yield from itertools.islice(steps, BLOCK)
    print(RESULT, len(calls) / BLOCK, flush=True)
    os._exit(0)


if __name__ == "__main__":
    all_steps, sys.argv[0] = toolkit.Run.steps, "recipes/ndsdf.py"
    with patch.object(toolkit.Run, "steps", paced):
        runpy.run_path(sys.argv[0], run_name="__main__")
