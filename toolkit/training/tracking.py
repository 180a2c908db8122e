"""What the main process shows and records: the progress bar, train.log, metrics.jsonl and trackers."""

import json
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.tracking import filter_trackers, get_available_trackers
from PIL import Image
from tqdm.auto import tqdm

from toolkit.training.errors import InputError, did_you_mean
from toolkit.training.files import write_text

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


def read_rows(run_folder: Path, up_to_step: int) -> list[dict[str, Any]]:
    path = run_folder / "metrics.jsonl"
    rows = []
    for line in path.read_text().splitlines() if path.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:  # the line that a kill cut short
            continue
    return [row for row in rows if row["step"] <= up_to_step]


def finite_or_none(values: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


class Recorder:
    def __init__(self, folder: Path, accelerator: Accelerator) -> None:
        self._folder, self._accelerator = folder, accelerator
        self._bar: tqdm | None = None
        self._printed_at = time.monotonic()

    def start_metrics(self, earlier_rows: list[dict[str, Any]], step: int) -> None:
        """Rows beyond the resumed step are dropped, as those steps will run again."""
        self._rewrite(earlier_rows)
        self._first_step = step

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        write_text(self._folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def start_trackers(self, names: Sequence[str], project: str, settings: dict[str, Any]) -> None:
        accelerator = self._accelerator
        directory = str(self._folder / "trackers")
        accelerator.project_configuration.logging_dir = directory
        accelerator.log_with = filter_trackers(list(names), directory)
        accelerator.init_trackers(project, init_kwargs={"tensorboard": {"purge_step": self._first_step + 1}})
        plain = {key: v if isinstance(v, int | float | str) else json.dumps(v) for key, v in settings.items()}
        for tracker in accelerator.trackers:
            if tracker.name == "tensorboard":  # its hyperparameter table would add an empty run per resume
                tracker.log({"config": "  \n".join(f"`{key}={value}`" for key, value in plain.items())}, step=0)
            else:
                tracker.store_init_configuration(plain)

    def start_bar(self, step: int, steps: int) -> None:
        self._steps = steps
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            self._bar = tqdm(initial=step, total=steps, unit="step", dynamic_ncols=True)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def say(self, text: str) -> None:
        tqdm.write(text)
        sys.stdout.flush()
        with (self._folder / "train.log").open("a", encoding="utf-8") as log:
            log.write(text + "\n")

    def record(self, step: int, values: dict[str, float]) -> None:
        with (self._folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **finite_or_none(values)}) + "\n")
        self._accelerator.log(values, step=step)
        shown: dict[str, float] = {name: values[name] for name in ("loss", "steps_per_second") if name in values}
        if self._bar is not None and "loss" in shown:
            self._bar.set_postfix(loss=f"{shown['loss']:.4g}", refresh=False)
        elif self._bar is None and time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES:
            self.say(f"step {step}/{self._steps}: {format_values(shown)}")
            self._printed_at = time.monotonic()

    def show(self, step: int, picture: Path) -> None:
        options: dict[str, dict[str, str]] = {"tensorboard": {"dataformats": "NHWC"}, "wandb": {}}
        for tracker in self._accelerator.trackers:
            if tracker.name in options:
                with Image.open(picture) as image:
                    pixels = np.array(image.convert("RGB"))[None]
                tracker.log_images({"preview": pixels}, step=step, **options[tracker.name])

    def amend(self, step: int, values: dict[str, float]) -> None:
        """Add values to a step's row, so that no step appears twice."""
        rows = read_rows(self._folder, step)
        last = rows.pop() if rows and rows[-1]["step"] == step else {"step": step}
        self._rewrite([*rows, last | finite_or_none(values)])
        self._accelerator.log(values, step=step)

    def close(self) -> None:
        self.close_bar()
        # Not end_training(), which would also destroy the process group under the rest of the program.
        while self._accelerator.trackers:
            self._accelerator.trackers.pop().finish()


def format_values(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in values.items())
