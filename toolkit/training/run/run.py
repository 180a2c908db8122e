"""`Run`: the folder, the step counter, logging, checkpoints and stops around a recipe's loop."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from accelerate import Accelerator
from torch import Tensor, nn

from toolkit.common.errors import InputError
from toolkit.common.locks import FolderLock
from toolkit.common.randomness import seed_step
from toolkit.common.sharing import on_main_process
from toolkit.common.warning_log import warning_log
from toolkit.common.write_errors import cannot_write
from toolkit.training.checkpoints.checkpointer import Checkpointer, Contents, Start
from toolkit.training.checkpoints.saving import first_unequal
from toolkit.training.checkpoints.state_files import Stateful
from toolkit.training.config.out_of_memory import advise_if_out_of_memory
from toolkit.training.config.recipe_files import recipe_name
from toolkit.training.run.failures import ERROR_FILE, Failures
from toolkit.training.run.folder import choose_checkpoint, claim_folder
from toolkit.training.run.journal import Journal, Progress
from toolkit.training.run.loader_checks import LoaderChecks
from toolkit.training.run.meter import Meter
from toolkit.training.run.stopping import SIGNAL_FILE, Stopped, Stopper
from toolkit.training.run.stream_positions import StreamPositions
from toolkit.training.run.tracking import check_trackers, format_values
from toolkit.training.settings import RecipeConfig
from toolkit.training.step.links import StepLinks
from toolkit.training.step.observer import ObservedRun, current_observer


class Run:
    """Enter it on every process after `accelerator.prepare`; it resumes if there is a checkpoint.

    Args:
        model: The network as it was before `prepare`. `run.init_from` loads into it.
        state: Whatever else changes during training, by name. It must be equal on all processes.
        export: The module that model.safetensors holds, if not `model`, as it is when the `with` block ends.
        export_frozen: If false, model.safetensors leaves out the frozen weights that still are as they were built.
            Loading it verifies that the model has the same ones. Checkpoints hold all weights in any case.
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
        export_frozen: bool = True,
    ) -> None:
        if cfg.run.keep_best and not (minimize or maximize):
            raise InputError("run.keep_best needs a score, and this recipe's Run names none. Set it to 0.")
        check_trackers(cfg.run.trackers)
        self._cfg, self._accelerator, self._observer = cfg, accelerator, current_observer.get()
        self._state, self._streams = state or {}, StreamPositions(accelerator, cfg)
        export, state = model if export is None else export, self._streams.added_to(self._state)
        self._contents = Contents(model, export, state, facts or {}, scoring or {}, export_frozen)
        self._progress = Progress(total=steps or cfg.steps)
        self._checkpointer = Checkpointer(cfg, accelerator, self._contents)
        self._meter = Meter(cfg, accelerator, model, minimize or maximize, -1 if minimize else 1)
        self._loaders = LoaderChecks(accelerator)
        self._due: set[int] = set()  # the intervals for which `every` was true in this step
        self._owed: set[int] = set()
        self._lock: FolderLock | None = None
        self._failures: Failures | None = None
        self._journal: Journal | None = None  # on the main process only

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 0. After a stop, the rest of the `with` block is skipped.

        A `break`, taken on all processes, finishes the run early and counts its step as done.
        """
        cfg, accelerator, progress, meter = self._cfg.run, self._accelerator, self._progress, self._meter
        observed = ObservedRun(accelerator, *self._contents[:2], self._state, progress.total)
        self._stopper.enter_loop()
        self._streams.undo_peeks()
        self._say_each(self._loaders.before_loop(cfg.allow_changes))
        self._checkpointer.restart_clock()
        if self._journal:
            self._journal.start_bar(progress.done, progress.total)
            self._journal.follow()
        while (step := progress.done) < progress.total:
            if step >= (cfg.stop_at_step or math.inf):
                self._save_and_stop()
            seed_step(cfg.seed, step, accelerator.process_index, accelerator.device)
            meter.begin_step(step)
            progress.in_step = True
            self._owed, self._due, progress.owed = progress.owed, set(), set()
            if self._observer:
                self._observer.before_step(observed, step)
            yield step
            self._say_each(self._loaders.after_step(meter.paused))
            if self._observer:
                self._observer.after_step(observed, step, self._loaders.used_prepared_loader)
            self._count_step()

            last, scored = progress.done == progress.total, cfg.keep_best > 0 and meter.score_name in meter.reported
            decision = self._stopper.after_step(self._checkpointer.overdue or scored, meter.paused, last)
            if decision.stop:
                self._save_and_stop()
            if decision.save or last or (cfg.checkpoint_every and progress.done % cfg.checkpoint_every == 0):
                self._save()
            elif meter.paused or progress.done % cfg.log_every == 0:
                self._write_row()
        self._export_weights()
        self._stopper.set_interruptible(True)

    def every(self, interval: int | None, last: bool = True) -> bool:
        """Whether to evaluate or preview: if this step completes a multiple of `interval`; on the final step, `last`.

        Call it on all processes. What follows a true answer in the step does not count against throughput. If a stop
        cuts that short, the answer is true again in the first step of the resume.
        """
        done = self._progress.done + 1
        due = last if done == self._progress.total else bool(interval and done % interval == 0)
        due = due or (interval in self._owed and done < self._progress.total)
        if self._observer:
            due = self._observer.evaluates(interval)
        if due:
            self._meter.pause()
            self._due |= {interval} if interval else set()
        return due

    def interruptible(self) -> AbstractContextManager[None]:
        """A block that a stop signal abandons, so that the save comes before the launcher's kill.

        It suits long evaluations and exports. It must change no training state, and may wait for other processes
        only through `share_work`. Before and after the loop, all of the run's `with` block is like this.
        In the final step it runs to its end, as no resume could make up for it.
        """
        progress = self._progress
        if progress.in_step and progress.current_step == progress.total:
            return nullcontext()

        def postpone() -> None:
            progress.owed |= self._due
            self.say(f"The stop cut short the evaluation of step {progress.current_step}.")

        return self._stopper.interruptible(postpone)

    def log(self, **values: Tensor | float) -> None:
        """Average scalars into the next row of metrics, with no wait for the device. Call on all processes."""
        for name, value in values.items():
            self._meter.logged.add(name, value)

    def report(self, **metrics: Tensor | float) -> None:
        """Print and record results as they are, such as an evaluation's. The main process's values count."""
        if self._journal and metrics:
            values = {name: float(value) for name, value in metrics.items()}
            if self._observer:
                self._observer.report(values)
            self._meter.reported |= values
            self._progress.reported |= values.keys()
            self.say(f"step {self._progress.current_step}: {format_values(values)}")

    def show(self, picture: Path) -> None:
        """Send a preview to the trackers, if it was written."""
        if self._journal and picture.is_file():
            self._journal.show(self._progress.current_step, picture)

    def say(self, text: str) -> None:
        """Print once, clear of the progress bar, and keep the text in train.log.

        The report shows each line that starts with "warning: ", as it does those of `warnings.warn`.
        """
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
        return self.folder / f"previews/step-{self._progress.current_step:08d}.png"

    def __enter__(self) -> Self:
        accelerator, progress = self._accelerator, self._progress
        progress.started, self._stopper = time.monotonic(), Stopper(accelerator, self._cfg.run)
        try:
            self.folder, checkpoint = on_main_process(accelerator, self._claim_folder)
            start = self._checkpointer.load(self.folder, checkpoint, progress.total, self._loaders.lengths)
            if start.manifest:
                progress.resume(start.manifest, start.changed)
                start.remarks.extend(self._loaders.resume(start.manifest, self._cfg.run.allow_changes))
                start.remarks.extend(self._streams.resume())
            on_main_process(accelerator, lambda: self._open_journal(checkpoint, start))
            warning_log.open(self.folder / "train.log")
            self._failures = Failures(self.folder, accelerator.process_index, progress, self._journal)
            StepLinks.of(accelerator).metrics = self._meter.logged
            self._stopper.start(self.folder, self._failures.exit_if_a_peer_failed)
        except BaseException:
            self._release()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._stopper.set_interruptible(False)
        try:
            if error is None:
                self._finish()
            elif not self._end_early(error):
                return False
        except Exception as late_error:
            if error is None:
                self._end_early(late_error)
            raise
        finally:
            self._release()
        self._stopper.raise_signal()  # also one from the last save or the report, which had no step left to stop
        return error is not None

    def _claim_folder(self) -> tuple[Path, Path | None]:
        recipe = recipe_name(type(self._cfg))
        folder, self._lock = claim_folder(self._cfg.run, recipe)
        return folder, choose_checkpoint(self._cfg.run, recipe, folder)

    def _open_journal(self, checkpoint: Path | None, start: Start) -> None:
        self._journal = Journal(self.folder, self._cfg, self._accelerator, self._progress, self._contents)
        try:
            for name in (ERROR_FILE, SIGNAL_FILE):
                (self.folder / name).unlink(missing_ok=True)
            self._journal.open(checkpoint, start)
        except OSError as error:
            raise cannot_write(self.folder, error.strerror or str(error)) from None

    def _say_each(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.say(line)

    def _count_step(self) -> None:
        self._progress.in_step = False
        self._progress.done += 1
        self._meter.end_step()
        if self._journal:
            self._journal.advance()

    def _write_row(self) -> None:
        self._progress.latest |= (row := self._meter.take_row())
        if row and self._journal:
            self._journal.record(self._progress.done, row)
            self._journal.follow()

    def _save(self, ended_early: bool = False) -> None:
        entries = {"score": self._meter.score, "ended early": ended_early, **self._loaders.manifest_entries()}
        self._write_row()  # raises on a value that is not finite, before it can reach a checkpoint
        if name := first_unequal(self._accelerator):
            self.say(f"warning: the processes hold different values of {name}. `toolkit check` finds the cause.")
        self._streams.gather()
        self._checkpointer.save(self._progress.manifest_entries() | entries)
        self._progress.saved = self._progress.done
        if self._journal:
            self._journal.write_summary("running")

    def _save_and_stop(self) -> None:
        if self._progress.done > self._progress.saved:
            self._save()
        raise Stopped

    def _export_weights(self) -> None:
        on_main_process(self._accelerator, lambda: self._journal.end_loop() if self._journal else None)

    def _finish(self) -> None:
        progress, meter = self._progress, self._meter
        if progress.in_step:  # the loop was left by a break
            self._count_step()
            self._save(ended_early=True)
            self._export_weights()
        if not self._journal:
            return
        self._journal.export_changes(scored_again=bool(meter.reported))
        if meter.reported:  # results from after the loop join the last step's row
            self._journal.amend(progress.done, meter.reported)
            if meter.score is not None:
                self._checkpointer.set_score(progress.done, meter.score)
        progress.latest |= meter.reported | meter.peak_memory()
        self._journal.finished(meter.score_name)

    def _end_early(self, error: BaseException) -> bool:
        """Record a stop or a failure. Returns whether it was an orderly stop, whose exception ends here."""
        assert self._failures is not None
        self._stopper.stop_watching()
        if not isinstance(error, Stopped | KeyboardInterrupt) or self._failures.any_recorded():
            advise_if_out_of_memory(error, self._cfg)
            self._failures.record(error)
            return False
        if self._journal:
            self._progress.latest |= self._meter.peak_memory()
            self._journal.stopped()
        if isinstance(error, Stopped):
            self._stopper.wait_for_all_ranks()
        return isinstance(error, Stopped)

    def _release(self) -> None:
        links = StepLinks.of(self._accelerator)
        self._stopper.stop_watching()
        links.metrics = None
        if self._journal:
            self._journal.close()
        if self._lock:
            self._lock.release()
        self._stopper.restore_handlers()
        links.end_workers()
        if self._failures:  # or a refused run would close the log of one that is open
            warning_log.close()
