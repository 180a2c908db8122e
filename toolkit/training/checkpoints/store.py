"""Checkpoint folders: sealed by a manifest, renamed into place, verified before use, pruned last."""

import functools
import hashlib
import json
import re
import shutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolkit.common.errors import InputError
from toolkit.common.files import file_checksum, sync, write_json, written_atomically
from toolkit.training.checkpoints import frozen_files

FORMAT_VERSION = 2
WHOLE_WEIGHTS_VERSION = 1  # a file with all of a model's weights has not changed since, so older releases read it
AFTER_THE_LOOP = "after-the-loop.safetensors"
"""The exported tensors that the recipe changed after its last step. Verbs take them, and a resume does not."""


def checkpoint_path(run_folder: Path, step: int) -> Path:
    return run_folder / "checkpoints" / f"step-{step:08d}"


def partial_path(run_folder: Path) -> Path:
    """Where a checkpoint is written before it counts."""
    return run_folder / "checkpoints" / ".partial"


def list_checkpoints(run_folder: Path) -> list[Path]:
    """Oldest first."""
    found = (run_folder / "checkpoints").glob("step-*")
    return sorted((path for path in found if re.fullmatch(r"step-\d+", path.name)), key=checkpoint_step)


def checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    return json.loads((checkpoint / "manifest.json").read_text())


def seal(run_folder: Path, manifest: dict[str, Any]) -> None:
    """Turn the partial folder into the checkpoint of `manifest["step"]`."""
    partial = partial_path(run_folder)
    usual_mode = (partial / "state.json").stat().st_mode
    checksums = {}
    for path in sorted(partial.iterdir()):
        path.chmod(usual_mode)  # Accelerate's weights come out private, whatever the umask
        sync(path)
        checksums[path.name] = file_checksum(path)
    _write_manifest(partial, {"format_version": FORMAT_VERSION, **manifest, "sha256": checksums})
    sync(partial)
    partial.rename(checkpoint_path(run_folder, manifest["step"]))
    sync(partial.parent)


def set_score(checkpoint: Path, score: float | None) -> None:
    """For a score that was measured after the checkpoint was written."""
    _write_manifest(checkpoint, read_manifest(checkpoint) | {"score": score})


def amend_export(checkpoint: Path, write: Callable[[Path], None] | None) -> None:
    """Add, replace or remove its `AFTER_THE_LOOP` file. The checkpoint is whole at every moment."""
    manifest, path = read_manifest(checkpoint), checkpoint / AFTER_THE_LOOP
    if manifest["sha256"].pop(path.name, None):
        _write_manifest(checkpoint, manifest)
    path.unlink(missing_ok=True)
    if write:
        with written_atomically(path) as partial:
            write(partial)
        manifest["sha256"][path.name] = file_checksum(path)
        _write_manifest(checkpoint, manifest)


def is_amended(checkpoint: Path) -> bool:
    return (checkpoint / AFTER_THE_LOOP).is_file() and AFTER_THE_LOOP in read_manifest(checkpoint)["sha256"]


def forget_scores(run_folder: Path) -> bool:
    """Returns whether any checkpoint had one. A damaged one must not be sealed anew."""
    scored = [path for path in _best_first(list_checkpoints(run_folder)) if not find_damage(path)]
    for checkpoint in scored:
        set_score(checkpoint, None)
    return bool(scored)


def discard(checkpoint: Path) -> None:
    """Of one that was moved elsewhere and linked back, only the link goes."""
    if checkpoint.is_symlink():
        checkpoint.unlink()
    else:
        shutil.rmtree(checkpoint, ignore_errors=True)


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_json(folder / "manifest.json", manifest | {"own_sha256": _own_checksum(manifest)})


def _own_checksum(manifest: dict[str, Any]) -> str:
    content = json.loads(json.dumps({key: value for key, value in manifest.items() if key != "own_sha256"}))
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def find_damage(checkpoint: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. A format from a newer release is an `InputError`."""
    try:
        manifest = read_manifest(checkpoint)
        check_format_version(checkpoint, manifest["format_version"])
        if manifest["own_sha256"] != _own_checksum(manifest):
            return "manifest.json does not match its checksum"
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return "manifest.json is missing or unreadable"
    for name, checksum in manifest["sha256"].items():
        try:
            if _recent_checksum(checkpoint / name) != checksum:
                return f"{name} does not match its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
    for name in manifest.get("frozen", ()):
        if not frozen_files.find_whole(checkpoint, name, manifest):
            return frozen_files.describe_damage(checkpoint, name, manifest)
    return None


def _recent_checksum(path: Path) -> str:
    """A verb asks four times for its gigabytes. A file of the last two seconds could change and keep its times."""
    status = path.stat()
    if time.time() - status.st_ctime < 2:
        return file_checksum(path)
    return _checksum_of(
        path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, time.monotonic() // 60)
    )


@functools.lru_cache(64)
def _checksum_of(path: Path, state: object) -> str:
    return file_checksum(path)


def verified(checkpoint: Path) -> Path:
    if damage := find_damage(checkpoint):
        raise InputError(f"{checkpoint} is damaged: {damage}. Name its run folder to use the newest whole one.")
    return checkpoint


def check_format_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade Plainloop."
        )


def newest_checkpoint(run_folder: Path) -> Path | None:
    """The newest whole checkpoint, or None if none was ever written."""
    problems: list[str] = []
    for checkpoint in reversed(list_checkpoints(run_folder)):
        if (damage := find_damage(checkpoint)) is None:
            for problem in problems:
                warnings.warn(f"{problem}. Using {checkpoint.name}.", stacklevel=1)
            return checkpoint
        problems.append(f"{checkpoint} is damaged: {damage}")
    if problems:
        raise InputError(f"{'; '.join(problems)}. No checkpoint is whole: restore one, or use a new run.dir.")
    return None


def set_aside_later_checkpoints(run_folder: Path, step: int) -> None:
    """Checkpoints beyond the resumed one are damaged. They stay, under names that nothing resumes."""
    for checkpoint in list_checkpoints(run_folder):
        if checkpoint_step(checkpoint) > step:
            damaged = checkpoint.with_name(f"damaged-{checkpoint.name}")
            discard(damaged)
            checkpoint.rename(damaged)


def prune(run_folder: Path, keep_last: int, keep_best: int) -> None:
    checkpoints = list_checkpoints(run_folder)
    best = _best_first(checkpoints)[:keep_best]
    for checkpoint in checkpoints[:-keep_last]:
        if checkpoint not in best:
            # Renamed first, so that a kill halfway leaves no stump that looks like a checkpoint.
            discard(partial_path(run_folder))
            discard(checkpoint.rename(partial_path(run_folder)))


def best_checkpoint(run_folder: Path) -> Path | None:
    """The whole checkpoint with the best score, if any has one."""
    for checkpoint in _best_first(list_checkpoints(run_folder)):
        if not (damage := find_damage(checkpoint)):
            return checkpoint
        warnings.warn(f"Passing over {checkpoint}: {damage}.", stacklevel=1)
    return None


def _best_first(checkpoints: list[Path]) -> list[Path]:
    scores = {path: score for path in checkpoints if (score := _score(path)) is not None}
    return sorted(scores, key=scores.__getitem__, reverse=True)


def _score(checkpoint: Path) -> float | None:
    try:
        return float(read_manifest(checkpoint)["score"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
