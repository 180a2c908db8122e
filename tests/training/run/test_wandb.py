"""Weights & Biases, offline: each start leaves a record file, which `wandb sync` joins by the run's id."""

import json
import struct
from pathlib import Path

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from tests.helpers import command, fork, interrupt, metric_rows, summary

RUN = "tests/training/hazard_recipe.py", "run.trackers=[wandb]", "run.dir=a"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "DATA", "CACHE"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb home"))


def records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which a record may come in several pieces."""
    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def logged(folder):
    ids, losses = [], {}
    for path in sorted(Path(folder).glob("trackers/wandb/offline-run-*/*.wandb*")):
        for record in records(path):
            ids += [record.run.run_id] if record.HasField("run") else []
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            if "loss" in row:
                assert row["_step"] not in losses
                losses[row["_step"]] = row["loss"]
    return ids, losses


def test_a_resume_continues_the_same_run_and_a_branch_starts_another():
    fork(*RUN, "run.stop_at_step=10")
    fork(*RUN, "run.dir=b", "run.resume=a")
    fork(*RUN, processes=2)
    ids, losses = logged("a")
    assert len(ids) >= 2 and len(set(ids)) == 1 and set(logged("b")[0]).isdisjoint(ids)
    assert losses == {row["step"]: row["loss"] for row in metric_rows("a")} and len(losses) == 15


@pytest.mark.slow
def test_a_launcher_that_also_ends_wandbs_helper_costs_no_checkpoint():
    start = command(*RUN, "steps=999", "pause_seconds=0.1", launcher="torchrun")
    output = interrupt("a", lambda process: process.terminate(), start)
    assert summary("a")["status"] == "stopped" and f"Continue from step {summary('a')['step']}" in output
