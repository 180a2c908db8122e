"""`Run`: the folder, the step counter, logging, checkpoints and stops around a recipe's loop."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from toolkit.training import checkpoints
from toolkit.training.ema import EMA
from toolkit.training.errors import InputError
from toolkit.training.failures import ErrorFile, cannot_write, why_full
from toolkit.training.journal import Journal, Progress
from toolkit.training.loader import dataset_lengths, end_workers
from toolkit.training.locks import FolderLock
from toolkit.training.metrics import PendingMeans, peak_memory, pending_of
from toolkit.training.optimizers import scheduled_optimizers, scheduler_warnings
from toolkit.training.randomness import derive_seed, seed_host_generators
from toolkit.training.recipe_files import recipe_name
from toolkit.training.resume import check_resumable, check_saveable, describe_resume, restore, scores_are_outdated
from toolkit.training.run_folder import choose_checkpoint, claim_folder
from toolkit.training.saving import describe_layout, first_unequal, prepared_models, write_checkpoint
from toolkit.training.settings import RecipeConfig
from toolkit.training.sharing import Agreement, Interruptions, on_main_process
from toolkit.training.state_files import Stateful
from toolkit.training.stopping import Stopped, StopSignals
from toolkit.training.tracking import check_trackers, finite_or_none, format_values
from toolkit.training.weights import load_matching, read_weights

_SECONDS_BETWEEN_CHECKPOINTS = 600
_STOP_NOTE = ".stopping"
PREPARED_LOADER = (
    "The step takes its batch from a prepared DataLoader, whose position no checkpoint holds, so a resumed run "
    "trains on other samples. Give its dataset to a StepLoader."
)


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
        scoring: JSON values of the adjustable settings that shape that metric. If they change, or a fact does whose
            name does not start with "training", earlier checkpoints lose their scores.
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
        scoring: Mapping[str, Any] | None = None,
    ) -> None:
        if cfg.run.keep_best and not (minimize or maximize):
            raise InputError("run.keep_best needs a score, and this recipe's Run names none. Set it to 0.")
        check_trackers(cfg.run.trackers)
        self._cfg, self._accelerator, self._model = cfg, accelerator, model
        self._state, self._facts, self._scoring = state or {}, facts or {}, scoring or {}
        check_saveable(model, accelerator, self._state, {**self._facts, **self._scoring})
        self._optimizers = scheduled_optimizers(accelerator, self._state)
        self._trains_on_a_prepared_loader = False
        self._export = model if export is None else export
        self._steps, self._samples = steps or cfg.steps, dataset_lengths(accelerator)
        self._score_name, self._score_sign = minimize or maximize, -1 if minimize else 1
        self._progress, self._in_step = Progress(), False
        models = (*prepared_models(accelerator), model)
        names: dict[Tensor, str] = {p: name for each in models for name, p in each.named_parameters()}
        self._pending = PendingMeans(accelerator, names, cfg.run.skips_in_a_row)
        self._reported: dict[str, float] = {}  # since the last row of metrics
        self._paused_at: float | None = None
        self._timed_steps, self._timed_seconds = 0, 0.0
        self._signals = StopSignals()
        self._lock: FolderLock | None = None
        self._journal: Journal | None = None  # on the main process only

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 0. After a stop, the rest of the `with` block is skipped.

        A `break`, taken on all processes, finishes the run early and counts its step as done.
        """
        cfg, accelerator, progress, signals = self._cfg.run, self._accelerator, self._progress, self._signals
        self._interruptions.end()
        agreement, save_requested = Agreement(accelerator), False
        rank, on_gpu = accelerator.process_index, accelerator.device.type == "cuda"
        self._saved_at_time = started = time.monotonic()
        if self._journal:
            self._journal.start_bar(progress.done, self._steps)
        first_step, iterators = progress.done, len(accelerator.gradient_state.dataloader_references)
        while progress.done < self._steps:
            if progress.done >= (cfg.stop_at_step or math.inf):
                self._stop()
            # Dropout and the like then depend on the step, not on what ran before it.
            seed = derive_seed(cfg.seed, "step", progress.done, rank)
            seed_host_generators(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
            self._paused_at, step_started = None, time.monotonic()
            self._in_step, self._pending.step = True, progress.done
            yield progress.done
            if progress.done == first_step:
                self._look_for_a_prepared_loader(iterators)
            now = time.monotonic()
            self._count_step((self._paused_at or now) - step_started)

            paused, last = self._paused_at is not None, progress.done == self._steps
            out_of_time = now - started > 60 * (cfg.max_minutes or math.inf)
            overdue = now - self._saved_at_time > _SECONDS_BETWEEN_CHECKPOINTS
            scored = cfg.keep_best > 0 and self._score_name in self._reported
            save_requested |= signals.take_save_request()  # it stands until the processes next agree
            requests = [signals.received, out_of_time, overdue or scored or save_requested]
            patience = math.inf if paused else 60 * cfg.timeout_minutes
            stop_signal, timed_out, save = agreement.poll(requests, paused or last, patience)
            if stop_signal or (timed_out and not last):
                signals.received = signals.received or stop_signal
                self._stop()
            if save or last or (cfg.checkpoint_every and progress.done % cfg.checkpoint_every == 0):
                self._save()
                save_requested = False
            elif paused or progress.done % cfg.log_every == 0:
                self._write_row()
        self._export_weights()
        self._interruptions.begin()

    def every(self, interval: int | None, last: bool = True) -> bool:
        """Whether to evaluate or preview: if this step completes a multiple of `interval`; on the final step, `last`.

        Call it on all processes. What follows a true answer in the step does not count against throughput.
        """
        done = self._progress.done + 1
        due = last if done == self._steps else bool(interval and done % interval == 0)
        if due and self._paused_at is None:
            self._paused_at = time.monotonic()
        return due

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A block that a stop signal abandons, so that the save comes before the launcher's kill.

        It suits long evaluations and exports. It must change no training state, and may wait for other processes
        only through `share_work`. Before and after the loop, all of the run's `with` block is like this.
        """
        if Interruptions.current is not None:
            yield
            return
        try:
            self._interruptions.begin()
            yield
            self._interruptions.cancel()
        except Stopped:
            self._interruptions.leave()
            if self._in_step:
                self.say(
                    f"The stop cut short the evaluation of step {self._current_step}. A resume does not repeat it."
                )
        finally:
            self._interruptions.cancel()

    def log(self, **values: Tensor | float) -> None:
        """Average scalars into the next row of metrics, with no wait for the device. Call on all processes."""
        for name, value in values.items():
            self._pending.add(name, value)

    def report(self, **metrics: Tensor | float) -> None:
        """Print and record results as they are, such as an evaluation's. The main process's values count."""
        if self._journal and metrics:
            values = {name: float(value) for name, value in metrics.items()}
            self._reported |= values
            self._progress.reported |= values.keys()
            self.say(f"step {self._current_step}: {format_values(values)}")

    def show(self, picture: Path) -> None:
        """Send a preview to the trackers, if it was written."""
        if self._journal and picture.is_file():
            self._journal.show(self._current_step, picture)

    def say(self, text: str) -> None:
        """Print once, clear of the progress bar, and keep the text in train.log."""
        if self._journal:
            self._journal.say(text)

    def suggest(self, *words: str, recipe: str | None = None) -> None:
        """Name the command that the finished run prints last, word by word.

        The words are a verb and its settings, to which run.dir is added; or the settings of another shipped `recipe`.
        """
        if self._journal:
            self._journal.suggestion = words, recipe

    @property
    def preview_path(self) -> Path:
        """previews/step-N.png in the run folder, for the step in progress or, after the loop, the last."""
        return self.folder / f"previews/step-{self._current_step:08d}.png"

    @property
    def _current_step(self) -> int:
        """Counted from 1."""
        return self._progress.done + self._in_step

    def __enter__(self) -> Self:
        accelerator, self._progress.started = self._accelerator, time.monotonic()
        try:
            self.folder, checkpoint = on_main_process(accelerator, self._claim_folder)
            self._error_file, self._interruptions = ErrorFile(self.folder), Interruptions(self._signals, accelerator)
            self._setups = [optimizer.as_built(self.folder) for optimizer in self._optimizers]
            remarks = self._resume(checkpoint) if checkpoint else self._initialize()
            remarks += scheduler_warnings(accelerator, self._optimizers)
            on_main_process(accelerator, lambda: self._open_journal(checkpoint, remarks))
        except BaseException:
            self._release()
            raise
        pending_of[accelerator] = self._pending
        self._signals.install(self._look_at_the_others)
        self._interruptions.begin()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._interruptions.cancel()
        try:
            if error is not None:
                return self._end_early(error)
            try:
                self._finish()
            except Exception as late_error:
                self._end_early(late_error)
                raise
        finally:
            self._release()
        self._exit_if_signalled()  # during the last save or the report, where there was no step left to stop after
        return False

    def _claim_folder(self) -> tuple[Path, Path | None]:
        recipe = recipe_name(type(self._cfg))
        folder, self._lock = claim_folder(self._cfg.run, recipe)
        return folder, choose_checkpoint(self._cfg.run, recipe, folder)

    def _release(self) -> None:
        self._signals.stop_watching()
        pending_of.pop(self._accelerator, None)
        if self._journal:
            self._journal.close()
        if self._lock:
            self._lock.release()
        self._signals.remove()
        end_workers(self._accelerator)

    def _initialize(self) -> list[str]:
        cfg = self._cfg.run
        if cfg.init_from is None:
            return []
        tensors, _ = read_weights(cfg.init_from)
        advice = "List such names in run.init_skip, or set run.init_strict=false."
        report = load_matching(self._model, tensors, cfg.init_from, advice, cfg.init_skip, cfg.init_strict)
        for holder in self._state.values():
            if isinstance(holder, EMA):
                holder.restart()
        return [report]

    def _resume(self, checkpoint: Path) -> list[str]:
        changes = check_resumable(checkpoint, self._cfg, self._facts, self._samples)
        manifest = checkpoints.read_manifest(checkpoint)
        if manifest["step"] > self._steps:
            raise InputError(f"{checkpoint} is past steps={self._steps}. Raise steps, or use a new run.dir.")
        restore(checkpoint, self.folder, self._accelerator, self._state, bool(changes))
        self._progress.resume(manifest)
        if manifest["ended early"] and not changes:  # or repeating the command would undo the recipe's `break`
            self._steps = manifest["step"]
        return describe_resume(checkpoint, self._cfg, changes, describe_layout(self._cfg, self._accelerator))

    def _open_journal(self, checkpoint: Path | None, remarks: list[str]) -> None:
        self._journal = Journal(self.folder, self._cfg, self._accelerator, self._progress, self._export, self._facts)
        try:
            self._error_file.clear()
            (self.folder / _STOP_NOTE).unlink(missing_ok=True)
            self._journal.open(checkpoint, self._model, remarks)
            manifest = checkpoint and checkpoints.read_manifest(checkpoint)
            if manifest and scores_are_outdated(manifest, self._facts, self._scoring):
                self._forget_scores()
        except OSError as error:
            raise cannot_write(self.folder, error.strerror or str(error)) from None

    def _forget_scores(self) -> None:
        if checkpoints.forget_scores(self.folder) and self._cfg.run.keep_best:
            self.say("The validation has changed, so the best checkpoint is chosen among those from here on.")

    def _look_for_a_prepared_loader(self, iterators_before: int) -> None:
        """An iterator that outlives its step has a position. An evaluation's ends within it, unless by a `break`."""
        iterators = self._accelerator.gradient_state
        begun_in_step = len(iterators.dataloader_references) > iterators_before and self._paused_at is None
        if iterators.in_dataloader and (begun_in_step or not self._samples):
            self._trains_on_a_prepared_loader = True
            self.say(f"warning: {PREPARED_LOADER}")

    def _count_step(self, seconds: float) -> None:
        self._in_step = False
        self._progress.done += 1
        self._timed_steps += 1
        self._timed_seconds += seconds
        if self._journal:
            self._journal.advance()

    def _write_row(self) -> None:
        if not self._timed_steps:
            return
        read_started = time.monotonic()
        row = self._pending.read()  # waits for the device, which is part of the steps' time
        seconds = self._timed_seconds + time.monotonic() - read_started
        row["steps_per_second"] = self._timed_steps / seconds
        row["samples_per_second"] = row["steps_per_second"] * self._cfg.batch_size
        row["data_wait_share"] = min(self._pending.seconds_waiting_for_data / seconds, 1)
        row |= peak_memory(self._accelerator.device) | self._reported
        self._progress.latest |= row
        self._reported, self._timed_steps, self._timed_seconds = {}, 0, 0.0
        self._pending.seconds_waiting_for_data = 0
        if self._journal:
            self._journal.record(self._progress.done, row)

    def _score(self) -> float | None:
        score = self._score_sign * self._reported.get(self._score_name or "", math.nan)
        return score if math.isfinite(score) else None

    def _save(self, ended_early: bool = False) -> None:
        progress, score = self._progress, self._score()
        self._write_row()  # raises on a value that is not finite, before it can reach a checkpoint
        manifest = {"step": progress.done, "seconds": progress.seconds, "facts": self._facts, "score": score}
        manifest |= {"metrics": finite_or_none(progress.latest), "reported": sorted(progress.reported)}
        manifest |= {"ended early": ended_early, "samples": self._samples}
        manifest |= {"optimizers": self._setups, "scoring": self._scoring}
        if name := first_unequal(self._accelerator):
            self.say(f"warning: the processes hold different values of {name}. `toolkit check` finds the cause.")
        write_checkpoint(self.folder, self._cfg, self._accelerator, self._state, self._export, manifest)
        progress.saved, self._saved_at_time = progress.done, time.monotonic()
        if self._journal:
            self._journal.write_summary("running")

    def _export_weights(self) -> None:
        if self._journal:
            self._journal.close_bar()
        on_main_process(self._accelerator, self._write_final_weights)

    def _write_final_weights(self) -> None:
        assert self._journal
        self._journal.write_weights(self.folder / "model.safetensors")

    def _stop(self) -> None:
        if self._progress.done > self._progress.saved:
            self._save()
        raise Stopped

    def _finish(self) -> None:
        if self._in_step:  # the loop was left by a break
            self._count_step(0)
            self._save(ended_early=True)
            self._export_weights()
        if not self._journal:
            return
        done = self._progress.done
        if self._reported:  # results from after the loop join the last step's row
            self._journal.amend(done, self._reported)
            last = checkpoints.checkpoint_path(self.folder, done)
            if (score := self._score()) is not None and last.is_dir():
                checkpoints.set_score(last, score)
                checkpoints.prune(self.folder, self._cfg.run.keep_last, self._cfg.run.keep_best)
        self._progress.latest |= self._reported | peak_memory(self._accelerator.device)
        self._journal.finished(self._score_name)

    def _end_early(self, error: BaseException) -> bool:
        """Record a stop or a failure. Returns whether the program goes on after the `with` block."""
        self._signals.stop_watching()
        if not isinstance(error, Stopped | KeyboardInterrupt) or self._error_file.exists():
            return self._fail(error)
        if self._journal:
            self._progress.latest |= peak_memory(self._accelerator.device)
            self._journal.stopped()
        if isinstance(error, KeyboardInterrupt):
            return False
        self._interruptions.close()  # a rank that exits early makes the launcher end the others
        self._exit_if_signalled()
        return True

    def _exit_if_signalled(self) -> None:
        if self._signals.received == signal.SIGINT:
            raise KeyboardInterrupt from None
        if self._signals.received:
            raise SystemExit(128 + self._signals.received) from None

    def _fail(self, error: BaseException) -> bool:
        cause = cannot_write(self.folder, why) if (why := why_full(error)) else error
        first = self._error_file.claim(cause, self._accelerator.process_index, self._progress.done)
        if not (first or isinstance(cause, InputError | FloatingPointError)):  # those come on all processes
            self._tell_of_anothers_failure()
            raise SystemExit(1) from None
        if self._journal:
            would_recur = isinstance(error, InputError) and self._progress.saved == self._steps
            self._journal.failed(f"Failed: {type(cause).__name__}: {cause}", resumable=not would_recur)
        if cause is not error:
            raise cause from None
        return False

    def _look_at_the_others(self, left: threading.Event) -> None:
        if self._accelerator.num_processes > 1:
            self._error_file.exit_if_written(left, self._tell_of_anothers_failure)
            self._signals.pass_on(self.folder / _STOP_NOTE)

    def _tell_of_anothers_failure(self) -> None:
        if self._journal:
            self._journal.failed(self._error_file.read())
