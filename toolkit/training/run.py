"""`Run`: the folder, the step counter, logging, checkpoints and stops around a recipe's loop."""

import math
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from accelerate import Accelerator
from filelock import FileLock, Timeout
from torch import Tensor, nn

from toolkit.training import checkpoints
from toolkit.training.accelerator import on_main_process
from toolkit.training.config_files import recipe_file, recipe_name
from toolkit.training.ema import EMA
from toolkit.training.errors import InputError
from toolkit.training.files import write_json, write_text, written_atomically
from toolkit.training.metrics import PendingMeans, peak_memory
from toolkit.training.randomness import derive_seed, seed_host_generators
from toolkit.training.resume import check_resumable, check_saveable, restore
from toolkit.training.run_folder import choose_folder, describe_environment, keep_source, resume_command
from toolkit.training.saving import config_text, describe_layout, write_checkpoint
from toolkit.training.settings import RecipeConfig, flatten
from toolkit.training.state_files import Stateful
from toolkit.training.stopping import Agreement, Stopped, StopSignals
from toolkit.training.tracking import Recorder, check_trackers, finite_or_none, format_values, read_rows
from toolkit.training.weights import load_matching, read_weights, save_weights

_SECONDS_BETWEEN_CHECKPOINTS = 600


class Run:
    """Enter it on every process after `accelerator.prepare`; it resumes if there is a checkpoint.

    Args:
        model: The network as it was before `prepare`. `run.init_from` loads into it.
        state: Whatever else changes during training, by name. It must be equal on all processes.
        export: The module that model.safetensors holds, if not `model`.
        facts: JSON values that the model takes from the data, such as class names. They are saved with the
            weights, and a resume on data with other facts is refused.
        steps: The run's length where it is not `cfg.steps`, as when it follows from a number of epochs.
        minimize, maximize: The reported metric by which `run.keep_best` ranks checkpoints.
    """

    folder: Path

    def __init__(
        self,
        cfg: RecipeConfig,
        accelerator: Accelerator,
        model: nn.Module,
        *,
        state: Mapping[str, Stateful] | None = None,
        export: nn.Module | None = None,
        facts: Mapping[str, Any] | None = None,
        steps: int | None = None,
        minimize: str | None = None,
        maximize: str | None = None,
    ) -> None:
        if cfg.run.keep_best and not (minimize or maximize):
            raise InputError("run.keep_best needs a score, and this recipe's Run names none. Set it to 0.")
        check_trackers(cfg.run.trackers)
        self._cfg, self._accelerator, self._model = cfg, accelerator, model
        self._state, self._facts = state or {}, facts or {}
        check_saveable(model, accelerator, self._state, self._facts)
        self._in_step = False
        self._export = model if export is None else export
        self._steps = steps or cfg.steps
        self._score_name, self._score_sign = minimize or maximize, -1 if minimize else 1
        self._done = self._saved_at_step = 0  # steps completed
        self._earlier_seconds = 0.0
        self._pending = PendingMeans(accelerator)
        self._reported: dict[str, float] = {}  # since the last row of metrics
        self._latest: dict[str, float] = {}
        self._paused_at: float | None = None
        self._signals, self._stop_signal = StopSignals(), 0
        self._lock: FileLock | None = None
        self._recorder: Recorder | None = None  # on the main process only

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 0. After a stop, the rest of the `with` block is skipped.

        A `break`, taken on all processes, finishes the run early and counts its step as done.
        """
        cfg, accelerator = self._cfg.run, self._accelerator
        agreement, save_requested = Agreement(accelerator.num_processes), False
        self._saved_at_time = started = time.monotonic()
        self._timed_steps, self._timed_seconds = 0, 0.0
        if self._recorder:
            self._recorder.start_bar(self._done, self._steps)
        while self._done < self._steps:
            if self._done >= (cfg.stop_at_step or math.inf):
                self._stop()
            # Dropout and the like then depend on the step, not on what ran before it.
            seed = derive_seed(cfg.seed, "step", self._done, accelerator.process_index)
            seed_host_generators(seed)
            if accelerator.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            self._paused_at, step_started = None, time.monotonic()
            self._in_step = True
            yield self._done
            self._in_step, now = False, time.monotonic()
            self._done += 1
            self._timed_steps += 1
            self._timed_seconds += (self._paused_at or now) - step_started
            if self._recorder:
                self._recorder.advance()

            paused, last = self._paused_at is not None, self._done == self._steps
            out_of_time = now - started > 60 * (cfg.max_minutes or math.inf)
            overdue = now - self._saved_at_time > _SECONDS_BETWEEN_CHECKPOINTS
            scored = cfg.keep_best > 0 and self._score_name in self._reported
            save_requested |= self._signals.take_save_request()  # it stands until the processes next agree
            requests = [self._signals.received, out_of_time, overdue or scored or save_requested]
            self._stop_signal, timed_out, save = agreement.poll(requests, now=paused or last)
            if self._stop_signal or (timed_out and not last):
                self._stop()
            if save or last or (cfg.checkpoint_every and self._done % cfg.checkpoint_every == 0):
                self._save()
                save_requested = False
            elif paused or self._done % cfg.log_every == 0:
                self._write_row()
        self._export_weights()
        self._signals.immediate = True

    def _export_weights(self) -> None:
        if self._recorder:
            self._recorder.close_bar()
            with written_atomically(self.folder / "model.safetensors") as partial:
                save_weights(partial, self._export, self._cfg, self._done, self._facts)

    def every(self, interval: int | None, last: bool = True) -> bool:
        """Whether this step completes a multiple of `interval`; on the final step, `last`.

        Call it on all processes. What follows a true answer in the step does not count against throughput.
        """
        done = self._done + 1
        due = last if done == self._steps else bool(interval and done % interval == 0)
        if due and self._paused_at is None:
            self._paused_at = time.monotonic()
        return due

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A block that a stop signal abandons, so that the save comes before the launcher's kill.

        It suits long previews and exports. It must change no training state and wait for no other process.
        """
        try:
            self._signals.immediate = True
            yield
        except Stopped:
            pass
        finally:
            self._signals.immediate = False

    def log(self, **values: Tensor | float) -> None:
        """Average scalars into the next row of metrics, with no wait for the device. Call on all processes."""
        for name, value in values.items():
            self._pending.add(self._done, name, value)

    def report(self, **metrics: Tensor | float) -> None:
        """Print and record results as they are, such as an evaluation's. The main process's values count."""
        if self._recorder and metrics:
            values = {name: float(value) for name, value in metrics.items()}
            self._reported |= values
            self.say(f"step {min(self._done + 1, self._steps)}: {format_values(values)}")

    def show(self, picture: Path) -> None:
        """Send a preview to the trackers, if it was written."""
        if self._recorder and picture.is_file():
            self._recorder.show(min(self._done + 1, self._steps), picture)

    def say(self, text: str) -> None:
        """Print once, clear of the progress bar, and keep the text in train.log."""
        if self._recorder:
            self._recorder.say(text)

    def __enter__(self) -> Self:
        self._started = time.monotonic()
        try:
            self.folder, checkpoint = on_main_process(self._accelerator, self._claim_folder)
            opening = self._resume(checkpoint) if checkpoint else self._initialize()
            if self._accelerator.is_main_process:
                self._open_records(checkpoint, opening)
        except BaseException:
            self._release()
            raise
        self._signals.install()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._signals.immediate = False
        stopped = isinstance(error, Stopped | KeyboardInterrupt)
        number = self._stop_signal or self._signals.received
        try:
            if error is None and self._in_step:
                self._done, self._timed_steps = self._done + 1, self._timed_steps + 1
                self._save()
                self._export_weights()
            if self._recorder:
                self._close_records("stopped" if stopped else "failed" if error else "finished", error)
        finally:
            self._release()
        if isinstance(error, Stopped) and number == signal.SIGINT:
            raise KeyboardInterrupt from None
        if isinstance(error, Stopped) and number:
            raise SystemExit(128 + number) from None
        return isinstance(error, Stopped)

    def _claim_folder(self) -> tuple[Path, Path | None]:
        folder, checkpoint = choose_folder(self._cfg.run, recipe_name(type(self._cfg)))
        self._lock = FileLock(folder / ".lock")  # the system frees it when a process dies
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is writing to {folder}. Stop it, or use another run.dir.") from None
        return folder, checkpoint

    def _release(self) -> None:
        self._signals.remove()
        if self._recorder:
            self._recorder.close()
        if self._lock:
            self._lock.release()

    def _initialize(self) -> list[str]:
        cfg = self._cfg.run
        if cfg.init_from is None:
            return []
        tensors, _ = read_weights(cfg.init_from)
        report = load_matching(self._model, tensors, cfg.init_from, cfg.init_skip, cfg.init_strict)
        for holder in self._state.values():
            if isinstance(holder, EMA):
                holder.restart()
        return [report]

    def _resume(self, checkpoint: Path) -> list[str]:
        changes = check_resumable(checkpoint, self._cfg, self._facts)
        manifest = checkpoints.read_manifest(checkpoint)
        if manifest["step"] > self._steps:
            raise InputError(f"{checkpoint} is past steps={self._steps}. Raise steps, or use a new run.dir.")
        restore(checkpoint, self._accelerator, self._state)
        self._done = self._saved_at_step = manifest["step"]
        self._earlier_seconds = manifest["seconds"]
        self._latest = {name: math.nan if v is None else v for name, v in manifest["metrics"].items()}
        lines = [f"Resuming from {checkpoint}", *(f"  changed {change}" for change in changes)]
        if (
            (asked := self._cfg.run.resume)
            and asked != "latest"
            and not checkpoint.resolve().is_relative_to(Path(asked).expanduser().resolve())
        ):
            lines.append(f"run.dir has a checkpoint of its own, so run.resume={asked} is not used.")
        before, now = manifest["layout"], describe_layout(self._cfg, self._accelerator)
        if moved := [f"{key} {before[key]} -> {now[key]}" for key in now if before[key] != now[key]]:
            lines.append(f"The layout changed ({', '.join(moved)}): same samples, but not the same rounding.")
        return lines

    def _open_records(self, checkpoint: Path | None, opening: list[str]) -> None:
        config = type(self._cfg)
        self._write_summary("running")  # first, as it marks the folder as a run's
        write_text(self.folder / "config.yaml", config_text(self._cfg))
        environment = describe_environment(self._accelerator)
        write_json(self.folder / "environment.json", environment)
        if source := recipe_file(config):
            keep_source(source, self.folder, self._done)
        checkpoints.set_aside_later_checkpoints(self.folder, self._done)
        self._recorder = Recorder(self.folder, self._accelerator)
        self._recorder.start_metrics(
            read_rows(checkpoint.parents[1], self._done)
            if checkpoint and checkpoint.parent.name == "checkpoints"
            else [],
            self._done,
        )
        settings = flatten(self._cfg.model_dump(mode="json"))
        self._recorder.start_trackers(self._cfg.run.trackers, recipe_name(config), settings)
        parameters = sum(p.numel() for p in self._model.parameters() if p.requires_grad)
        layout = "{device}, processes {processes}, threads {threads}, mixed precision {precision}"
        for line in (
            f"Run folder: {self.folder}",
            f"{parameters:,} parameters on {layout.format(**environment)}",
            *opening,
        ):
            self.say(line)

    def _close_records(self, status: str, error: BaseException | None) -> None:
        assert self._recorder
        self._recorder.close_bar()
        if status == "finished" and self._reported:  # results from after the loop join the last step's row
            self._recorder.amend(self._done, self._reported)
            self._latest |= self._reported
        self._latest |= peak_memory(self._accelerator.device)
        self._write_summary(status)
        if status == "finished":
            self.say(f"Finished {self._done} steps in {self._seconds():.0f} s. Results are in {self.folder}")
            return
        self.say(f"Stopped after step {self._done}." if status == "stopped" else f"Failed: {error!r}")
        would_recur = isinstance(error, InputError) and self._done == self._steps
        if checkpoints.list_checkpoints(self.folder) and not would_recur:
            command = resume_command(recipe_file(type(self._cfg)), self.folder, self._accelerator.num_processes)
            self.say(f"Continue from step {self._saved_at_step} with: {command}")

    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def _write_summary(self, status: str) -> None:
        summary = {"status": status, "step": self._done, "processes": self._accelerator.num_processes}
        metrics = finite_or_none(self._latest)
        write_json(self.folder / "summary.json", summary | {"seconds": self._seconds(), "metrics": metrics})

    def _write_row(self) -> None:
        if not self._timed_steps:
            return
        read_started = time.monotonic()
        row = self._pending.read()  # waits for the device, which is part of the steps' time
        row["steps_per_second"] = self._timed_steps / (self._timed_seconds + time.monotonic() - read_started)
        row["samples_per_second"] = row["steps_per_second"] * self._cfg.batch_size
        row |= peak_memory(self._accelerator.device) | self._reported
        self._latest |= row
        self._reported, self._timed_steps, self._timed_seconds = {}, 0, 0.0
        if self._recorder:
            self._recorder.record(self._done, row)

    def _stop(self) -> None:
        if self._done > self._saved_at_step:
            self._save()
        raise Stopped

    def _save(self) -> None:
        score = self._score_sign * self._reported.get(self._score_name or "", math.nan)
        self._write_row()  # raises on a value that is not finite, before it can reach a checkpoint
        manifest = {
            "step": self._done,
            "seconds": self._seconds(),
            "facts": self._facts,
            "metrics": finite_or_none(self._latest),
            "score": score if math.isfinite(score) else None,
        }
        write_checkpoint(self.folder, self._cfg, self._accelerator, self._state, self._export, manifest)
        if self._recorder:
            self._write_summary("running")
        self._accelerator.wait_for_everyone()  # a rank that exits early makes the launcher end the others
        self._saved_at_step, self._saved_at_time = self._done, time.monotonic()
