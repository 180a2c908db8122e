"""The batch script's own decisions, against stand-ins for SLURM's commands."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.helpers import ROOT, wait_until

COMMANDS = {
    "srun": """printf '%s\\n' "$@" > words; trap 'sleep 0.2; touch saved; exit 1' TERM; echo $$ > step.pid
        while [ ! -e end ]; do sleep 0.02; done; exit "$(cat end)" """,
    "scancel": 'kill -TERM "$(cat step.pid)"',
    "scontrol": 'case "$1 $2" in "show hostnames") echo first; echo second;; "show job") echo "$JOB";; '
    '"requeue 7") ls > requeued;; esac',
}
RUNNING = "JobState=RUNNING PreemptTime=None"


@pytest.mark.parametrize(
    ("event", "job", "status", "requeued"),
    [
        (signal.SIGUSR1, RUNNING, 1, True),
        (signal.SIGTERM, "JobState=RUNNING PreemptTime=2026-01-01T00:00:00", 1, True),
        (signal.SIGTERM, "JobState=COMPLETING PreemptTime=None", 1, False),
        (None, RUNNING, 0, False),
        (None, RUNNING, 2, False),
    ],
    ids=["time limit", "grace time", "cancelled", "finished", "failed"],
)
def test_the_job_comes_back_only_if_slurm_stopped_it(event, job, status, requeued):
    for name, body in COMMANDS.items():
        Path(name).write_text(f"#!/bin/bash\n{body}\n")
        Path(name).chmod(0o755)
    variables = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "JOB": job, "SLURM_JOB_ID": "7"}
    variables |= dict.fromkeys(
        ("SLURM_JOB_NODELIST", "SLURM_JOB_NUM_NODES", "SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE"), "2"
    )
    if event is None:
        Path("end").write_text(str(status))
    with subprocess.Popen(["bash", ROOT / "cluster/slurm.sbatch", "my dir/a b.py", "x=$(y) z"], env=variables) as batch:
        if event:
            wait_until(lambda: Path("step.pid").exists() and Path("step.pid").read_text())
            batch.send_signal(event)
        if event == signal.SIGTERM:
            os.kill(int(Path("step.pid").read_text()), event)
        assert batch.wait(20) == status
    assert Path("requeued").exists() == requeued and (not requeued or "saved" in Path("requeued").read_text())
    words = Path("words").read_text().splitlines()
    assert words[-4:] == ["--rdzv-endpoint=first:20007", "my dir/a b.py", "run.dir=runs/a b/job-7", "x=$(y) z"]
