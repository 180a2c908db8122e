"""Whether a checkpoint may be continued with today's settings and data, and loading it."""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from accelerate import Accelerator
from torch import nn

from toolkit.training.checkpoints import read_manifest
from toolkit.training.errors import InputError
from toolkit.training.settings import RecipeConfig, flatten, former_values, marked_keys
from toolkit.training.state_files import Stateful, encode_state, load_state


def check_saveable(
    model: nn.Module, accelerator: Accelerator, state: Mapping[str, Stateful], facts: Mapping[str, Any]
) -> None:
    """Find before the first step what a checkpoint would fail on, or would leave out."""
    holders = [*accelerator._models, *(holder for holder in state.values() if isinstance(holder, nn.Module))]
    saved = {parameter for holder in holders for parameter in holder.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in saved:
            raise InputError(f"No checkpoint would hold {name}. Pass its model to accelerator.prepare before Run.")
    try:
        encode_state({name: holder.state_dict() for name, holder in state.items()})
        json.dumps(facts)
    except TypeError as error:
        raise InputError(f"Run cannot save its state or facts: {error}. Convert it to a Python type.") from None


def changed_settings(saved: Mapping[str, Any], cfg: RecipeConfig) -> list[str]:
    """A line for each method setting that differs.

    A key that the recipe gained counts unless it has its default, or the value with which earlier runs were trained.
    """
    before, now = flatten(saved), flatten(cfg.model_dump(mode="json"))
    explicit = flatten(cfg.model_dump(mode="json", exclude_defaults=True))
    before = {key: value for key, value in former_values(type(cfg)).items() if key in explicit} | before
    keys = (before.keys() | explicit.keys()) - marked_keys(type(cfg), "adjustable")
    return [
        f"{key}: {before.get(key, '(absent)')} -> {now.get(key, '(absent)')}"
        for key in sorted(keys)
        if key not in before or key not in now or before[key] != now[key]
    ]


def changed_facts(saved: Mapping[str, Any], facts: Mapping[str, Any]) -> list[str]:
    now = json.loads(json.dumps(facts))
    return [f"the data's {name}: {saved.get(name)} -> {now[name]}" for name in now if saved.get(name) != now[name]]


def check_resumable(checkpoint: Path, cfg: RecipeConfig, facts: Mapping[str, Any], samples: list[int]) -> list[str]:
    """Refuse changes to the method unless they are allowed; then return them."""
    saved = yaml.safe_load((checkpoint / "config.yaml").read_text(encoding="utf-8"))
    manifest = read_manifest(checkpoint)
    changes = changed_settings(saved, cfg) + changed_facts(manifest["facts"], facts)
    if manifest["samples"] != samples:
        before, now = (", ".join(map(str, lengths)) or "none" for lengths in (manifest["samples"], samples))
        changes.append(f"the number of training samples: {before} -> {now}")
    if changes and not cfg.run.allow_changes:
        raise InputError(
            f"{checkpoint} was trained otherwise:\n  " + "\n  ".join(changes) + "\n"
            "Use a new run.dir to start anew, or set run.allow_changes=true to continue with these changes."
        )
    return changes


def describe_resume(checkpoint: Path, cfg: RecipeConfig, changes: list[str], layout: Mapping[str, Any]) -> list[str]:
    lines = [f"Resuming from {checkpoint}", *(f"  changed {change}" for change in changes)]
    asked = cfg.run.resume
    if asked and asked != "latest" and not checkpoint.resolve().is_relative_to(Path(asked).expanduser().resolve()):
        lines.append(f"run.dir has a checkpoint of its own, so run.resume={asked} is not used.")
    before = read_manifest(checkpoint)["layout"]
    if moved := [f"{key} {before[key]} -> {now}" for key, now in layout.items() if before[key] != now]:
        lines.append(f"The layout changed ({', '.join(moved)}): same samples, but not the same rounding.")
    return lines


def restore(checkpoint: Path, accelerator: Accelerator, state: Mapping[str, Stateful]) -> None:
    saved = load_state(checkpoint)
    if saved.keys() != state.keys():
        raise InputError(
            f"{checkpoint} holds the state {sorted(saved)}, but the recipe names {sorted(state)}. "
            "Use run.init_from to take the weights alone."
        )
    optimizers, scaler = accelerator._optimizers, accelerator.scaler
    built_groups = [[dict(group) for group in optimizer.param_groups] for optimizer in optimizers]
    try:
        if not (checkpoint / "scaler.pt").exists():
            accelerator.scaler = None  # the run is switching to fp16, and starts with a new loss scale
        accelerator.load_state(str(checkpoint))
        for name, holder in state.items():
            holder.load_state_dict(saved[name])
    except (RuntimeError, ValueError, FileNotFoundError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{checkpoint} does not fit this recipe: {error}\nUse run.init_from to take the weights that fit."
        ) from None
    finally:
        accelerator.scaler = scaler
    # Loading also brings back the saved rates, which would silently undo an allowed change to them.
    for optimizer, groups in zip(optimizers, built_groups, strict=True):
        for group, built in zip(optimizer.param_groups, groups, strict=True):
            group.pop("initial_lr", None)
            group.update(built)
