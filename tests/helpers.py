import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]


def command(script, *words, processes=1, launcher="accelerate"):
    start = [sys.executable]
    if launcher == "accelerate":
        start += ["-m", "accelerate.commands.launch"]
        if processes > 1:
            start += ["--config_file", ROOT / "accelerate_config.yaml", "--num_processes", processes]
    elif launcher == "torchrun":
        start += [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local_addr=127.0.0.1",
            f"--nproc_per_node={processes}",
        ]
    return [*map(str, start), str(ROOT / script), *map(str, words)]


def _environment():
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return os.environ | loopback | {"PYTHONPATH": str(ROOT)}


def launch(*arguments, status=0, **options):
    result = subprocess.run(
        command(*arguments, **options), capture_output=True, text=True, env=_environment(), timeout=400
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def interrupt(folder, send, *arguments, **options):
    """Start a run, call `send(process)` once it has logged a step, and return its output after all of it has ended."""
    with Path("interrupted.log").open("w+") as log:
        process = subprocess.Popen(
            command(*arguments, **options), stdout=log, stderr=log, env=_environment(), start_new_session=True
        )
        try:
            metrics, deadline = Path(folder, "metrics.jsonl"), time.monotonic() + 300
            while not (metrics.exists() and metrics.stat().st_size):
                assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()
                time.sleep(0.01)
            descendants = psutil.Process(process.pid).children(recursive=True)
            send(process)
            process.wait(60)
            alive = psutil.wait_procs(descendants, timeout=10)[1]
            assert not [p for p in alive if p.status() != psutil.STATUS_ZOMBIE]
        finally:
            process.kill()
    return Path(log.name).read_text()


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def metric_rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
