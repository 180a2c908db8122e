"""What the main process writes as a run opens and as it ends."""

import functools
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from safetensors import SafetensorError

from toolkit.common.files import finite_or_none, write_json, write_text, written_atomically
from toolkit.common.warning_log import START_OF_A_RUN
from toolkit.training.checkpoints import store
from toolkit.training.checkpoints.checkpointer import Contents, Start
from toolkit.training.checkpoints.digests import digests
from toolkit.training.checkpoints.resume import scores_are_outdated
from toolkit.training.checkpoints.saving import config_text, first_not_finite
from toolkit.training.checkpoints.state_files import save_tensors
from toolkit.training.checkpoints.trainable_export import split_frozen
from toolkit.training.checkpoints.weights import save_weights
from toolkit.training.config.recipe_files import first_command, next_command, recipe_file, recipe_name, resume_command
from toolkit.training.report.live import LiveReport
from toolkit.training.report.records import read_warnings
from toolkit.training.run.folder import describe_environment, keep_source
from toolkit.training.run.tracking import Recorder, format_values, read_rows
from toolkit.training.settings import RecipeConfig, flatten


@dataclass
class Progress:
    total: int  # steps
    done: int = 0
    in_step: bool = False
    saved: int = 0  # the step of the newest checkpoint
    latest: dict[str, float] = field(default_factory=dict)  # each metric's last value
    reported: set[str] = field(default_factory=set)  # the metrics that are results
    owed: set[int] = field(default_factory=set)  # the intervals of the evaluations that a stop cut short
    started: float = field(default_factory=time.monotonic)  # moved back by the time of earlier starts

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def current_step(self) -> int:
        """Counted from 1."""
        return self.done + self.in_step

    def manifest_entries(self) -> dict[str, Any]:
        metrics, reported = finite_or_none(self.latest), sorted(self.reported)
        entries = {"step": self.done, "seconds": self.seconds, "metrics": metrics, "reported": reported}
        return entries | {"evaluations owed": sorted(self.owed)}

    def resume(self, manifest: Mapping[str, Any], settings_changed: bool) -> None:
        self.done = self.saved = manifest["step"]
        if manifest["ended early"] and not settings_changed:  # or repeating the command would undo a `break`
            self.total = self.done
        self.reported, self.owed = set(manifest["reported"]), set(manifest.get("evaluations owed", ()))
        self.started -= manifest["seconds"]
        self.latest = {name: math.nan if value is None else value for name, value in manifest["metrics"].items()}


class Journal(Recorder):
    def __init__(
        self,
        folder: Path,
        cfg: RecipeConfig,
        accelerator: Accelerator,
        progress: Progress,
        contents: Contents,
    ) -> None:
        super().__init__(folder, accelerator)
        self._cfg, self._progress, self._contents = cfg, progress, contents
        self._checkpoint: Path | None = None
        self._after_last_step: tuple[dict[str, str], dict[str, Any]] | None = None  # the export's digests and shapes
        self._report = LiveReport(folder)
        self.suggestion: tuple[Sequence[str], str | None] = (), None

    def open(self, checkpoint: Path | None, start: Start) -> None:
        config, folder, done = type(self._cfg), self._folder, self._progress.done
        self._checkpoint = checkpoint
        self.write_summary("running")  # first, as it marks the folder as a run's
        (folder / "report.html").unlink(missing_ok=True)  # it would show an earlier end
        write_text(folder / "config.yaml", config_text(self._cfg))
        environment = describe_environment(self._accelerator)
        environment["first_command"] = (checkpoint and first_command(folder)) or environment["command"]
        write_json(folder / "environment.json", environment)
        if source := recipe_file(config):
            keep_source(source, folder, done)
        store.set_aside_later_checkpoints(folder, done)
        in_a_run = checkpoint is not None and checkpoint.parent.name == "checkpoints"
        self.start_metrics(read_rows(checkpoint.parents[1], done) if checkpoint and in_a_run else [], done)
        self.start_trackers(self._cfg.run.trackers, recipe_name(config), flatten(self._cfg.model_dump(mode="json")))
        parameters = sum(p.numel() for p in self._contents.model.parameters() if p.requires_grad)
        for line in (
            f"{START_OF_A_RUN}{folder}",
            f"{parameters:,} parameters on {_layout_in_words(environment)}",
            *start.remarks,
        ):
            self.say(line)
        outdated = start.manifest and scores_are_outdated(start.manifest, self._contents.facts, self._contents.scoring)
        if outdated and store.forget_scores(folder) and self._cfg.run.keep_best:
            self.say("The validation has changed, so the best checkpoint is chosen among those from here on.")

    def follow(self) -> None:
        """Bring the report up to date, if it is time. The run's end says why, if that fails."""
        if self._report.is_due:
            progress, now = self._progress, time.strftime("%Y-%m-%d %H:%M:%S")  # a killed run's page says no more
            news = {"step": progress.done, "steps": progress.total, "seconds": progress.seconds, "at": now}
            with suppress(Exception):
                self._report.update(news)

    def write_summary(self, status: str, **more: Any) -> None:
        progress = self._progress
        summary = {"status": status, "step": progress.done, "processes": self._accelerator.num_processes}
        summary |= {"seconds": progress.seconds, "metrics": finite_or_none(progress.latest)}
        summary["reported"] = sorted(progress.reported)
        write_json(self._folder / "summary.json", summary | more)

    def write_weights(self, path: Path) -> None:
        model, export, _, facts, _, export_frozen = self._contents
        tensors, left_out = (export.state_dict(), {}) if export_frozen else split_frozen(export, model)
        gaps = {"left_out": left_out} if left_out else {}
        with written_atomically(path) as partial:
            save_weights(partial, tensors, self._cfg, self._progress.done, facts, gaps)

    def end_loop(self) -> None:
        self.close_bar()
        tensors, path = self._contents.export.state_dict(), self._folder / "model.safetensors"
        self._after_last_step = digests(tensors), _shapes(tensors)
        # Repeating a finished run's command must not undo, even for a while, what followed its loop.
        if not (path.is_file() and store.is_amended(self._last_checkpoint)):
            self.write_weights(path)

    def export_changes(self, scored_again: bool) -> None:
        """Store what the recipe did to the exported module after its loop, such as new BatchNorm statistics."""
        if self._after_last_step is None:
            return
        (before, shapes), tensors = self._after_last_step, self._contents.export.state_dict()
        if _shapes(tensors) != shapes:  # build_model would not fit them
            self.say(
                "warning: the exported module got other weight names or shapes after the loop, so model.safetensors "
                "holds it as of the last step. Save the changed one yourself."
            )
            return
        changed = {name: tensors[name] for name, now in digests(tensors).items() if now != before.get(name)}
        if changed or store.is_amended(self._last_checkpoint):
            self.write_weights(self._folder / "model.safetensors")
            if self._last_checkpoint.is_dir():
                write = functools.partial(save_tensors, tensors=changed)
                store.amend_export(self._last_checkpoint, write if changed else None)
        if changed and self._progress.reported and not scored_again:
            self.say("warning: the exported weights changed after the last run.report, so its results are not theirs.")

    @property
    def _last_checkpoint(self) -> Path:
        return store.checkpoint_path(self._folder, self._progress.done)

    def finished(self, score_name: str | None) -> None:
        progress, best = self._progress, self._earlier_best()
        self.write_summary("finished", **({"best": best} if best else {}))
        self._remove_rescue()
        main = {name: progress.latest[name] for name in ("loss", score_name) if name and name in progress.latest}
        self.say(
            f"Finished {progress.done} steps in {progress.seconds:.0f} s" + f": {format_values(main)}" * bool(main)
        )
        if best and score_name and score_name in best["metrics"]:
            self.say(
                f"model.safetensors holds those last weights. The best checkpoint is that of step {best['step']}: "
                + format_values({score_name: best["metrics"][score_name]})
            )
        if count := len(read_warnings(self._folder)):
            self.say(f"This run had {count} warning{'s' * (count > 1)}, which train.log and the report keep.")
        if self._write_report():
            self.say(f"Report: {self._folder / 'report.html'}")
        self.say(f"Next: {next_command(recipe_file(type(self._cfg)), self._folder, *self.suggestion)}")

    def _earlier_best(self) -> dict[str, Any] | None:
        """The step and the results of the best checkpoint, which verbs may prefer, if it is not the last."""
        best = store.best_checkpoint(self._folder) if self._cfg.run.keep_best else None
        if best is None or best == self._last_checkpoint:
            return None
        manifest = store.read_manifest(best)
        results = {name: manifest["metrics"].get(name) for name in manifest["reported"]}
        return {"step": manifest["step"], "metrics": {name: v for name, v in results.items() if v is not None}}

    def _remove_rescue(self) -> None:
        """The run has gone past that failure. It may have begun with those weights, though."""
        rescue, source = self._folder / "rescue", self._cfg.run.init_from
        if not (source and source.resolve().is_relative_to(rescue.resolve())):
            with suppress(OSError):
                (rescue / "model.safetensors").unlink()
                rescue.rmdir()

    def stopped(self) -> None:
        self.close_bar()
        self.write_summary("stopped")
        self.say(f"Stopped after step {self._progress.done}.")
        self._say_how_to_continue()
        self._write_report()

    def failed(self, cause: str, resumable: bool = True) -> None:
        """Each part is tried, as the disk or the device may be what failed."""
        self.close_bar()
        with suppress(OSError):
            self.write_summary("failed")
        self.say(cause)
        if resumable:
            self._say_how_to_continue()
        with suppress(OSError, RuntimeError, SafetensorError):
            if self._progress.done > self._progress.saved and not first_not_finite([self._contents.export]):
                self.write_weights(self._folder / "rescue" / "model.safetensors")
                self.say(
                    f"The weights as of the failure, after step {self._progress.done}, are in "
                    f"{self._folder / 'rescue'}, without the optimizer's state. "
                    "A new run takes them if run.init_from names that folder."
                )
        self._write_report(quietly=True)

    def _write_report(self, quietly: bool = False) -> bool:
        """Everything else is on the disk by now, and a report can be made again, so its failure is not the run's."""
        try:
            self._report.update({})
        except Exception as error:
            if not quietly:
                self.say(f"warning: report.html was not written: {error!r}. `toolkit report` tries again.")
            return False
        return True

    def _say_how_to_continue(self) -> None:
        source = self._folder if store.list_checkpoints(self._folder) else self._checkpoint
        if source is None:
            self.say("There is no checkpoint yet, so the same command starts anew.")
        elif source != self._folder:
            self.say(f"This folder has no checkpoint yet, so the same command starts from {source} again.")
        else:
            command = resume_command(recipe_file(type(self._cfg)), self._folder, self._accelerator)
            self.say(f"Continue from step {self._progress.saved} with: {command}")


def _shapes(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _layout_in_words(environment: Mapping[str, Any]) -> str:
    processes, threads, precision = (environment[name] for name in ("processes", "threads", "precision"))
    workers = f"{processes} process{'es' * (processes > 1)} with {threads} thread{'s' * (threads > 1)}"
    return f"{environment['device']}, {workers}, {'float32' if precision == 'no' else f'{precision} mixed precision'}"
