"""Writing a checkpoint's files, with all processes taking part."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from accelerate import Accelerator
from torch import nn

from toolkit.training import checkpoints
from toolkit.training.settings import RecipeConfig
from toolkit.training.state_files import Stateful, save_state
from toolkit.training.weights import CHECKPOINT_WEIGHTS, save_weights


def config_text(cfg: RecipeConfig) -> str:
    return yaml.safe_dump(cfg.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def describe_layout(cfg: RecipeConfig, accelerator: Accelerator) -> dict[str, Any]:
    """What may change on resume, at the price of other rounding."""
    return {
        "processes": accelerator.num_processes,
        "threads": torch.get_num_threads(),
        "microbatch_size": cfg.microbatch_size,
        "precision": accelerator.mixed_precision,
    }


def write_checkpoint(
    folder: Path,
    cfg: RecipeConfig,
    accelerator: Accelerator,
    state: Mapping[str, Stateful],
    export: nn.Module,
    manifest: dict[str, Any],
) -> None:
    """`manifest` holds at least the `step` and the data's `facts`."""
    partial = checkpoints.partial_path(folder)
    if accelerator.is_main_process:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    accelerator.wait_for_everyone()
    accelerator.save_state(str(partial))
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        save_state(partial, {name: holder.state_dict() for name, holder in state.items()})
        save_weights(partial / CHECKPOINT_WEIGHTS, export, cfg, manifest["step"], manifest["facts"])
        (partial / "config.yaml").write_text(config_text(cfg), encoding="utf-8")
        checkpoints.seal(folder, manifest | {"layout": describe_layout(cfg, accelerator)})
        checkpoints.prune(folder, cfg.run.keep_last, cfg.run.keep_best)
