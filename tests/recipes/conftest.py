import os

import pytest


@pytest.fixture(autouse=True)
def own_cores():
    """A run takes all the cores that it may use, and parallel test workers would then wait on each other's threads."""
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if not (worker and hasattr(os, "sched_setaffinity")):
        yield
        return
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)
    yield
    os.sched_setaffinity(0, cores)
