"""The guard through which verbs write their results: a file is replaced only by what wrote it, and only unchanged.

A hidden ledger beside the results holds each one's kind and SHA-256, so it moves and is copied with them.
"""

import json
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from toolkit.common.errors import InputError
from toolkit.common.files import file_checksum, sync, writing_to

LEDGER = ".plainloop-results"
RUN_RECORDS = (
    "config.yaml",
    "recipe.py",
    "environment.json",
    "train.log",
    "metrics.jsonl",
    "scores.jsonl",
    "summary.json",
    "error.txt",
    "report.html",
    "model.safetensors",
    "trained-cameras.json",
)
_RECORD_FOLDERS = ("checkpoints", "trackers", "rescue")
_STEP_PREVIEWS = "previews/step-*"
_CHANGED = "has been changed since it was written"


class Results:
    """Files of one `kind`, such as "masks", in or below `folder`. None may be one of the `inputs`.

    A file that no ledger lists is somebody else's, unless the new one equals it. Results of a `lesser` kind are
    replaced too.
    """

    def __init__(self, folder: Path, kind: str, inputs: Iterable[Path] = (), *, lesser: str = "") -> None:
        self.folder, self._kind, self._lesser = folder, kind, lesser
        self._inputs = {identity for path in inputs if (identity := _identity(path))}
        self._run = run_folder_of(folder)
        self._listed = _read_ledger(folder)

    def check(self, *paths: Path) -> None:
        """Refuse before the work what `writing` would refuse after it, whatever the new content."""
        for path in paths:
            self._is_own(path)

    def check_replaceable(self, *paths: Path) -> None:
        """Also refuse a file that no ledger lists, for results that must be replaced together or not at all."""
        for path in paths:
            if not self._is_own(path):
                raise _refusal(path)

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path with the same suffix, which takes the place of `path` if the block succeeds."""
        self.check(path)
        token = secrets.token_hex(4)  # containers that share a folder may have equal process numbers
        partial = path.with_name(f".{path.stem[:100]}.{token}.partial{path.suffix}")
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield partial
                sync(partial)
                checksum = _checksum(partial)
                if not self._is_own(path) and _checksum(path) != checksum:
                    raise _refusal(path)
                self._enter(path, checksum)  # first, so that a kill leaves no result without its entry
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def write_json(self, path: Path, content: Any) -> None:
        with self.writing(path) as partial:
            partial.write_text(json.dumps(content, indent=2) + "\n")

    def remove(self, *paths: Path) -> None:
        """All of them, or none."""
        self.check_replaceable(*paths)
        with writing_to(self.folder):
            for path in paths:
                path.unlink(missing_ok=True)

    def _is_own(self, path: Path) -> bool:
        """Whether it is absent or may be replaced. False if that is unknown; an error if it may not."""
        if self._is_step_preview(path):
            return True  # training draws them again, and `out` cannot name one
        if self._run or path.is_symlink():
            refuse_run_record(path)
        if not os.path.lexists(path):
            return True
        if _identity(path) in self._inputs:
            raise InputError(f"{path} is an input of this command or of its run. Set out to another place.")
        if not path.is_file():
            raise InputError(f"{path} is a folder or a broken link, where a file would go. Set out to another place.")
        entries = self._listed.get(self._name(path), ())
        checksum = _checksum(path) if entries else None
        if entries and (self._kind, checksum) not in entries:  # a command that shares the folder may have replaced it
            entries = _read_ledger(self.folder)[self._name(path)]
        if (self._kind, checksum) in entries or (self._lesser, checksum) in entries:
            return True
        if kinds := [kind for kind, listed in entries if listed == checksum]:
            raise _refusal(path, f"holds the {kinds[0]} of another command")
        if entries:
            raise _refusal(path, _CHANGED)
        return False

    def _enter(self, path: Path, checksum: str) -> None:
        entries, name = self._listed, self._name(path)
        if (self._kind, checksum) in entries[name] or self._is_step_preview(path):
            return
        entries[name].add((self._kind, checksum))
        _append(self.folder, {"file": name, "kind": self._kind, "sha256": checksum})

    def _is_step_preview(self, path: Path) -> bool:
        return bool(self._run and _matches(path, self._run, [_STEP_PREVIEWS]))

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


@contextmanager
def writing_result(path: Path | str, kind: str, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path to write, which becomes `path` unless that would replace a file of somebody else's.

    Only an unchanged result of the same `kind`, such as "scores", is replaced: never one of the `inputs`, a run's own
    record, or a result that was edited. Those are an `InputError`.
    """
    path = Path(path)
    with Results(path.parent, kind, inputs).writing(path) as partial:
        yield partial


def check_out(path: Path, run_folder: Path | None) -> Path:
    """Return `path`, unless it is a file that no verb wrote as it is now. Call it before slow work."""
    refuse_run_record(path)
    if path.is_file():
        checksums = {checksum for _, checksum in _read_ledger(path.parent).get(path.name, ())}
        if checksums and _checksum(path) not in checksums:
            raise _refusal(path, _CHANGED)
        if not checksums and run_folder:
            raise _refusal(path)
    return path


def is_run_folder(folder: Path) -> bool:
    try:
        return {"status", "step", "processes"} <= set(json.loads((folder / "summary.json").read_text()))
    except (OSError, ValueError, TypeError):
        return False


def run_folder_of(path: Path) -> Path | None:
    real = Path(os.path.realpath(path))
    return next((folder for folder in (real, *real.parents) if is_run_folder(folder)), None)


def refuse_run_record(path: Path, *more: str) -> None:
    patterns = [*RUN_RECORDS, *_RECORD_FOLDERS, *(f"{name}/*" for name in _RECORD_FOLDERS), *more]
    real = Path(os.path.realpath(path))
    if (run := run_folder_of(real)) and _matches(real, run, patterns):
        raise InputError(f"{path} belongs to the records of the run {run}. Set out to another place.")


def refuse_as_out(path: Path) -> None:
    refuse_run_record(path, _STEP_PREVIEWS)


def _refusal(path: Path, cause: str = "exists, and this command did not write it") -> InputError:
    return InputError(f"{path} {cause}. Move it, or set out to another place.")


def _matches(path: Path, root: Path, patterns: Iterable[str]) -> bool:
    name = os.path.relpath(Path(os.path.realpath(path.parent), path.name), os.path.realpath(root))
    return any(fnmatchcase(Path(name).as_posix(), pattern) for pattern in patterns)


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for all of a file's names and links."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _checksum(path: Path) -> str:
    with writing_to(path):
        return file_checksum(path)


def _append(folder: Path, entry: dict[str, Any]) -> None:
    # NFS can lose lines that several machines append to one file.
    own = "" if os.environ.get("GROUP_RANK", "0") == "0" else f"-{os.environ['GROUP_RANK']}"
    with (folder / f"{LEDGER}{own}").open("a") as file:
        file.write(f"\n{json.dumps(entry)}")  # the line before may have been cut short


def _read_ledger(folder: Path) -> defaultdict[str, set[tuple[str, str]]]:
    listed = defaultdict(set)
    for path in folder.glob(f"{LEDGER}*"):
        with writing_to(path):
            lines = path.read_bytes().splitlines()
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                listed[entry["file"]].add((entry["kind"], entry["sha256"]))
    return listed
