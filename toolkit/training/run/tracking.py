"""What the main process shows and records: the progress bar, train.log, metrics.jsonl and trackers."""

import json
import os
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.tracking import WandBTracker, filter_trackers, get_available_trackers
from PIL import Image
from tqdm import tqdm

from toolkit.common.errors import InputError, did_you_mean, printable
from toolkit.common.files import finite_or_none, write_text
from toolkit.common.progress_bars import progress_bar

_SECONDS_BETWEEN_LINES = 30


def check_trackers(names: Sequence[str]) -> None:
    """Accelerate would drop a tracker that is not installed without a word."""
    available = [str(tracker) for tracker in get_available_trackers()]
    for name in names:
        if name not in available:
            raise InputError(
                f"run.trackers: {name} is unknown or not installed.{did_you_mean(name, available)} "
                f"Install it, or choose from: {', '.join(available)}."
            )


def read_rows(run_folder: Path, up_to_step: int) -> list[str]:
    """The lines of metrics.jsonl. Only the last few are parsed, so that a long run resumes as quickly as a short."""
    path = run_folder / "metrics.jsonl"
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    while lines:
        with suppress(ValueError, KeyError, TypeError):  # the line that a kill cut short
            if json.loads(lines[-1])["step"] <= up_to_step:
                break
        lines.pop()
    return lines


class Recorder:
    def __init__(self, folder: Path, accelerator: Accelerator) -> None:
        self._folder, self._accelerator = folder, accelerator
        self._bar: tqdm | None = None
        self._printed_at = time.monotonic()

    def start_metrics(self, earlier_rows: list[str], step: int) -> None:
        """Rows beyond the resumed step are dropped, as those steps will run again."""
        self._rewrite(earlier_rows)
        self._first_step = step

    def _rewrite(self, rows: list[str]) -> None:
        write_text(self._folder / "metrics.jsonl", "".join(row + "\n" for row in rows))

    def start_trackers(self, names: Sequence[str], project: str, settings: dict[str, Any]) -> None:
        accelerator = self._accelerator
        directory = str(self._folder / "trackers")
        accelerator.project_configuration.logging_dir = directory
        chosen = [self._wandb(project) if name == "wandb" else name for name in names]
        accelerator.log_with = filter_trackers(chosen, directory)
        accelerator.init_trackers(project, init_kwargs={"tensorboard": {"purge_step": self._first_step + 1}})
        plain = {key: v if isinstance(v, int | float) else json.dumps(v) for key, v in settings.items()}
        plain |= {key: printable(v) for key, v in settings.items() if isinstance(v, str)}
        for tracker in accelerator.trackers:
            if tracker.name == "tensorboard":  # its hyperparameter table would add an empty run per resume
                tracker.log({"config": "  \n".join(f"`{key}={value}`" for key, value in plain.items())}, step=0)
            else:
                tracker.store_init_configuration(plain)

    def _wandb(self, project: str) -> WandBTracker:
        """A resume in the same folder continues the same run there, which discards steps that it has seen."""
        known = self._folder / "trackers" / "wandb-id.txt"
        if not (self._first_step and known.is_file()):
            write_text(known, secrets.token_hex(8))
        options = {"id": known.read_text().strip(), "name": self._folder.name, "dir": known.parent}
        return WandBTracker(os.environ.get("WANDB_PROJECT") or project, resume="allow", **options)

    def _tell_trackers(self, tell: Callable[[Any], object]) -> None:
        """A tracker that fails, as when a launcher has ended its helper process, must not cost a checkpoint."""
        for tracker in list(self._accelerator.trackers):
            try:
                tell(tracker)
            except Exception as error:
                self._accelerator.trackers.remove(tracker)
                self.say(f"warning: {tracker.name} gets no more metrics, as it failed: {error!r}")

    def start_bar(self, step: int, steps: int) -> None:
        self._steps = steps
        bar = progress_bar(initial=step, total=steps, unit="step")
        self._bar = None if bar.disable else bar

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def say(self, text: str) -> None:
        text = printable(text)
        with suppress(OSError):  # the terminal may have gone
            (tqdm if self._bar is None else self._bar).write(text)
            sys.stdout.flush()
        # A full disk is reported by the next row or checkpoint, and must not silence that report.
        with suppress(OSError), (self._folder / "train.log").open("a", encoding="utf-8") as log:
            log.write(text + "\n")

    def record(self, step: int, values: dict[str, float]) -> None:
        with (self._folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **finite_or_none(values)}) + "\n")
        self._tell_trackers(lambda tracker: tracker.log(values, step=step))
        shown: dict[str, float] = {name: values[name] for name in ("loss", "steps_per_second") if name in values}
        if self._bar is not None and "loss" in shown:
            self._bar.set_postfix(loss=f"{shown['loss']:.4g}", refresh=False)
        elif self._bar is None and time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES:
            self.say(f"step {step}/{self._steps}: {format_values(shown)}")
            self._printed_at = time.monotonic()

    def show(self, step: int, picture: Path) -> None:
        options: dict[str, dict[str, str]] = {"tensorboard": {"dataformats": "NHWC"}, "wandb": {}}

        def send(tracker: Any) -> None:
            if tracker.name in options:
                with Image.open(picture) as image:
                    pixels = np.array(image.convert("RGB"))[None]
                tracker.log_images({"preview": pixels}, step=step, **options[tracker.name])

        self._tell_trackers(send)

    def amend(self, step: int, values: dict[str, float]) -> None:
        """Add values to a step's row, so that no step appears twice."""
        rows = read_rows(self._folder, step)
        last = json.loads(rows.pop()) if rows and json.loads(rows[-1])["step"] == step else {"step": step}
        self._rewrite([*rows, json.dumps(last | finite_or_none(values))])
        self._tell_trackers(lambda tracker: tracker.log(values, step=step))

    def close(self) -> None:
        self.close_bar()
        # Not end_training(), which would also destroy the process group under the rest of the program.
        self._tell_trackers(lambda tracker: tracker.finish())
        self._accelerator.trackers.clear()


def format_values(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in values.items())
