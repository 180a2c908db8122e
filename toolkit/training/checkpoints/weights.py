"""model.safetensors: a run's weights under plain names, with the settings that rebuild the model."""

import json
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from toolkit.common.errors import InputError
from toolkit.training.checkpoints.resume import changed_facts, changed_settings
from toolkit.training.checkpoints.state_files import save_tensors
from toolkit.training.checkpoints.store import (
    FORMAT_VERSION,
    best_checkpoint,
    check_format_version,
    find_damage,
    newest_checkpoint,
)
from toolkit.training.settings import RecipeConfig

CHECKPOINT_WEIGHTS = "export.safetensors"  # Accelerate takes the name model.safetensors for what it prepared


def save_weights(path: Path, model: nn.Module, cfg: RecipeConfig, step: int, facts: Mapping[str, Any]) -> None:
    about = {"format_version": FORMAT_VERSION, "step": step, "config": cfg.model_dump(mode="json"), "facts": facts}
    save_tensors(path, model.state_dict(), {"format": "pt", "plainloop": json.dumps(about)})


def read_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the description in a weights file, a checkpoint, or a run's newest checkpoint."""
    if (path / CHECKPOINT_WEIGHTS).is_file():
        if damage := find_damage(path):
            raise InputError(f"{path} is damaged: {damage}. Name its run folder to use the newest whole one.")
        path = path / CHECKPOINT_WEIGHTS
    elif path.is_dir():
        checkpoint = newest_checkpoint(path)
        path = checkpoint / CHECKPOINT_WEIGHTS if checkpoint else path / "model.safetensors"
    if not path.is_file():
        raise InputError(f"There are no trained weights at {path}. Name the folder of a run that has saved.")
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {}).get("plainloop", "{}"))
            check_format_version(path, about.get("format_version", 0))
            return {name: file.get_tensor(name) for name in file.keys()}, about  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file ({error}). Pickles are never loaded.") from None


def trained_facts(cfg: RecipeConfig, *names: str) -> dict[str, Any]:
    """These facts about its data that the run in `cfg.run.dir` saved, for a verb that has no data."""
    facts = read_trained(cfg.run.dir)[1]["facts"]
    if missing := [name for name in names if name not in facts]:
        raise InputError(f"{cfg.run.dir} saved no {missing[0]}, so another recipe trained it. Check run.dir.")
    return {name: facts[name] for name in names}


def read_trained(path: Path | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if path is None:
        raise InputError("This needs a trained run. Set run.dir to its folder.")
    tensors, about = read_weights(path)
    if not about:
        raise InputError(f"{path} holds weights that no Plainloop run wrote. Use run.init_from for those.")
    return tensors, about


def load_trained(
    model: nn.Module, cfg: RecipeConfig, facts: Mapping[str, Any] | None = None, best: bool = False
) -> int:
    """Load the newest weights of the run in `cfg.run.dir`, and return how many steps they were trained for.

    `best` takes those with the best score, if any checkpoint has one.
    """
    checkpoint = best_checkpoint(cfg.run.dir) if best and cfg.run.dir else None
    tensors, about = read_trained(checkpoint or cfg.run.dir)
    assert cfg.run.dir is not None
    refuse_changes(changed_settings(about["config"], cfg) + changed_facts(about["facts"], facts or {}), cfg)
    load_matching(model, tensors, cfg.run.dir, "Use the recipe that trained it: recipe.py in its folder.")
    return about["step"]


def refuse_changes(changes: Sequence[str], cfg: RecipeConfig) -> None:
    if changes and not cfg.run.allow_changes:
        raise InputError(
            f"{cfg.run.dir} was trained otherwise:\n  " + "\n  ".join(changes) + "\n"
            "Use the saved values, which load_config fills in from Python, or set run.allow_changes=true."
        )


def load_matching(
    model: nn.Module,
    tensors: Mapping[str, Tensor],
    source: Path,
    advice: str,
    skip: Sequence[str] = (),
    strict: bool = True,
) -> str:
    """Load the tensors that fit and are not skipped. Returns a report of those that were left out.

    A module that resizes buffers as it loads them lists their names in `variable_length`.
    """
    own = model.state_dict()
    resized = {
        f"{path}.{name}" for path, part in model.named_modules() for name in getattr(part, "variable_length", ())
    }
    names = own.keys() | tensors.keys()
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"run.init_skip: {pattern} matches no weight. Names look like {min(names)}.")
    skipped = {name for name in names if any(fnmatchcase(name, pattern) for pattern in skip)}
    shared = (own.keys() & tensors.keys()) - skipped
    faults = {
        "missing": own.keys() - tensors.keys() - skipped,
        "unexpected": tensors.keys() - own.keys() - skipped,
        "of another shape": {name for name in shared - resized if own[name].shape != tensors[name].shape},
    }
    left_out = {**faults, "skipped": skipped}
    report = "".join(f"\n  {kind}: {', '.join(sorted(found))}" for kind, found in left_out.items() if found)
    loaded = shared - faults["of another shape"]
    if not loaded or (strict and any(faults.values())):
        raise InputError(f"The weights in {source} do not fit the model:{report}\n{advice}")
    model.load_state_dict({name: tensors[name] for name in loaded}, strict=False)
    return f"Loaded {len(loaded)} of {len(own)} tensors from {source}{report}"
