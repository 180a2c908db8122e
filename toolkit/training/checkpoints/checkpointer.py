"""Moves a run's models, optimizers and named state into checkpoints and back. All processes take part."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import Accelerator
from torch import nn

from toolkit.common.errors import InputError
from toolkit.common.private_names import prepared_models
from toolkit.training.checkpoints import store
from toolkit.training.checkpoints.optimizers import scheduled_optimizers, scheduler_warnings
from toolkit.training.checkpoints.packing import Packer
from toolkit.training.checkpoints.resume import check_resumable, check_saveable, describe_resume, restore
from toolkit.training.checkpoints.saving import collect_tensors, describe_layout, write_checkpoint
from toolkit.training.checkpoints.state_files import Stateful
from toolkit.training.checkpoints.trainable_export import remember_as_built
from toolkit.training.checkpoints.weights import load_matching, read_weights
from toolkit.training.settings import RecipeConfig
from toolkit.training.step.ema import EMA

_SECONDS_BETWEEN_CHECKPOINTS = 600
STREAM_POSITIONS = "stream positions"  # the entry that `Run` adds to the named state


class Contents(NamedTuple):
    """`Run`'s arguments of these names."""

    model: nn.Module
    export: nn.Module
    state: Mapping[str, Stateful]
    facts: Mapping[str, Any]
    scoring: Mapping[str, Any]
    export_frozen: bool = True


class Start(NamedTuple):
    remarks: list[str]
    manifest: dict[str, Any] | None = None  # of the checkpoint that was resumed
    changed: bool = False  # whether the settings or the data differ from it


class Checkpointer:
    def __init__(self, cfg: RecipeConfig, accelerator: Accelerator, contents: Contents) -> None:
        check_saveable(contents.model, accelerator, contents.state, {**contents.facts, **contents.scoring})
        self._cfg, self._accelerator, self._contents = cfg, accelerator, contents
        self._optimizers = scheduled_optimizers(accelerator, contents.state)
        self._packer: Packer | None = None  # on the main process only
        self.restart_clock()

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS

    def restart_clock(self) -> None:
        self._saved_at = time.monotonic()

    def load(self, folder: Path, checkpoint: Path | None, steps: int, dataset_lengths: list[int]) -> Start:
        """Resume `checkpoint` for the run in `folder`, or without one apply run.init_from."""
        self._folder, self._setups = folder, [optimizer.as_built(folder) for optimizer in self._optimizers]
        contents, is_main = self._contents, self._accelerator.is_main_process
        if is_main and not contents.export_frozen:
            remember_as_built(contents.export)
        start = self._resume(checkpoint, steps, dataset_lengths) if checkpoint else Start(self._initialize())
        start.remarks.extend(scheduler_warnings(self._accelerator, self._optimizers))
        if is_main:
            models = [model.state_dict() for model in prepared_models(self._accelerator)]
            self._packer = Packer(folder, collect_tensors(contents.export, models, contents.state)[1], checkpoint)
        return start

    def save(self, entries: Mapping[str, Any]) -> None:
        """`entries` go into the manifest, and hold at least the `step`."""
        _, export, state, facts, scoring, _ = self._contents
        manifest = {**entries, "facts": facts, "optimizers": self._setups, "scoring": scoring}
        write_checkpoint(self._folder, self._cfg, self._accelerator, state, export, manifest, self._packer)
        self.restart_clock()

    def set_score(self, step: int, score: float) -> None:
        """On the main process, for a score that was measured after that step's checkpoint was written."""
        if (checkpoint := store.checkpoint_path(self._folder, step)).is_dir():
            store.set_score(checkpoint, score)
            store.prune(self._folder, self._cfg.run.keep_last, self._cfg.run.keep_best)

    def _initialize(self) -> list[str]:
        cfg = self._cfg.run
        if cfg.init_from is None:
            return []
        tensors, about = read_weights(cfg.init_from, needs_frozen=False)
        advice = "List such names in run.init_skip, or set run.init_strict=false."
        model, left_out = self._contents.model, about.get("left_out")
        report = load_matching(model, tensors, cfg.init_from, advice, cfg.init_skip, cfg.init_strict, left_out)
        for holder in self._contents.state.values():
            if isinstance(holder, EMA):
                holder.restart()
        return [report]

    def _resume(self, checkpoint: Path, steps: int, dataset_lengths: list[int]) -> Start:
        changes = check_resumable(checkpoint, self._cfg, self._contents.facts, dataset_lengths)
        manifest = store.read_manifest(checkpoint)
        if manifest["step"] > steps:
            raise InputError(f"{checkpoint} is past steps={steps}. Raise steps, or use a new run.dir.")
        restore(checkpoint, self._folder, self._accelerator, self._contents.state, bool(changes))
        layout = describe_layout(self._cfg, self._accelerator)
        remarks = describe_resume(checkpoint, self._cfg, changes, layout, STREAM_POSITIONS in self._contents.state)
        return Start(remarks, manifest, bool(changes))
