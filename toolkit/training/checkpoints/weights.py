"""model.safetensors: a run's weights under plain names, with the settings that rebuild the model."""

import json
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from toolkit.common.errors import InputError
from toolkit.training.checkpoints.resume import changed_facts, changed_settings, refuse_changes
from toolkit.training.checkpoints.state_files import save_tensors
from toolkit.training.checkpoints.store import (
    AFTER_THE_LOOP,
    FORMAT_VERSION,
    WHOLE_WEIGHTS_VERSION,
    best_checkpoint,
    check_format_version,
    is_amended,
    newest_checkpoint,
    verified,
)
from toolkit.training.checkpoints.tensor_index import has_index, read_part
from toolkit.training.checkpoints.trainable_export import LeftOut, is_rebuilt
from toolkit.training.settings import RecipeConfig

CHECKPOINT_WEIGHTS = "export.safetensors"
_NOT_REBUILT = "frozen, and not as they were in training"


def save_weights(
    path: Path,
    tensors: Mapping[str, Tensor],
    cfg: RecipeConfig,
    step: int,
    facts: Mapping[str, Any],
    gaps: Mapping[str, Any],
) -> None:
    """`gaps` is empty if these are all of the model's tensors. Otherwise it holds `left_out` or `needs_checkpoint`."""
    version = FORMAT_VERSION if gaps else WHOLE_WEIGHTS_VERSION
    about = {"format_version": version, "step": step, "config": cfg.model_dump(mode="json"), "facts": facts, **gaps}
    save_tensors(path, tensors, {"format": "pt", "plainloop": json.dumps(about)})


def read_weights(path: Path, needs_frozen: bool = True) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the description in a weights file, a checkpoint, or a run's newest checkpoint.

    Without `needs_frozen`, an export of the trainable weights will do. Pass its `left_out` on to `load_matching`.
    """
    if (path / CHECKPOINT_WEIGHTS).is_file():
        return _read_checkpoint(verified(path))
    if path.is_dir():
        if checkpoint := newest_checkpoint(path):
            return _read_checkpoint(checkpoint)
        path = path / "model.safetensors"
    tensors, about = _read_file(path)
    if about.get("needs_checkpoint"):
        if (real := path.resolve()).name != CHECKPOINT_WEIGHTS or not has_index(real.parent):
            raise InputError(f"{path} lacks weights that other files of its checkpoint hold. Name that whole folder.")
        return _read_checkpoint(verified(real.parent))
    if needs_frozen and about.get("left_out"):
        raise InputError(f"{path} holds only the trainable weights, and this needs all. Name a checkpoint of its run.")
    return tensors, about


def _read_checkpoint(checkpoint: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, about = _read_file(checkpoint / CHECKPOINT_WEIGHTS)
    if about.pop("needs_checkpoint", False):
        tensors = read_part(checkpoint, "export")
    if is_amended(checkpoint):
        tensors |= _read_file(checkpoint / AFTER_THE_LOOP)[0]
    return tensors, about


def _read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.is_file():
        raise InputError(f"There are no trained weights at {path}. Name the folder of a run that has saved.")
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {}).get("plainloop", "{}"))
            check_format_version(path, about.get("format_version", 0))
            return {name: file.get_tensor(name) for name in file.keys()}, about  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file ({error}). Pickles are never loaded.") from None


def trained_facts(cfg: RecipeConfig, *names: str, optional: tuple[str, ...] = ()) -> dict[str, Any]:
    """These facts about its data that the run in `cfg.run.dir` saved, for a verb that has no data.

    The `optional` ones are included if it has them.
    """
    facts = read_trained(cfg.run.dir)[1]["facts"]
    if missing := [name for name in names if name not in facts]:
        raise InputError(f"{cfg.run.dir} saved no {missing[0]}, so another recipe trained it. Check run.dir.")
    return {name: facts[name] for name in (*names, *optional) if name in facts}


def read_trained(path: Path | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if path is None:
        raise InputError("This needs a trained run. Set run.dir to its folder.")
    tensors, about = read_weights(path, needs_frozen=False)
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
    refuse_other_method(cfg, about["config"], changed_facts(about["facts"], facts or {}))
    advice = "Use the recipe that trained it: recipe.py in its folder."
    load_matching(model, tensors, cfg.run.dir, advice, left_out=about.get("left_out"))
    return about["step"]


def refuse_other_method(cfg: RecipeConfig, saved: Mapping[str, Any], more: Sequence[str] = ()) -> None:
    advice = "Use the saved values, which load_config fills in from Python"
    refuse_changes(cfg.run.dir, [*changed_settings(saved, cfg), *more], cfg.run.allow_changes, advice)


def load_matching(
    model: nn.Module,
    tensors: Mapping[str, Tensor],
    source: Path,
    advice: str,
    skip: Sequence[str] = (),
    strict: bool = True,
    left_out: LeftOut | None = None,
) -> str:
    """Load the tensors that fit and are not skipped. Returns a report of the others.

    The model must already hold the frozen weights that the source has `left_out`.
    A module that resizes buffers as it loads them lists their names in `variable_length`. Those may be absent.
    """
    own, frozen = model.state_dict(), left_out or {}
    resized = {
        f"{path}.{name}" for path, part in model.named_modules() for name in getattr(part, "variable_length", ())
    }
    stored = tensors.keys() | frozen.keys()
    names = own.keys() | stored
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"run.init_skip: {pattern} matches no weight. Names look like {min(names)}.")
    skipped = {name for name in names if any(fnmatchcase(name, pattern) for pattern in skip)}
    shared = (own.keys() & tensors.keys()) - skipped
    rebuilt = (own.keys() & frozen.keys()) - skipped
    faults = {
        "missing": own.keys() - stored - skipped - resized,
        "unexpected": stored - own.keys() - skipped,
        "of another shape": {name for name in shared - resized if own[name].shape != tensors[name].shape},
        _NOT_REBUILT: {name for name in rebuilt if not is_rebuilt(own[name], frozen[name])},
    }
    unused = {**faults, "skipped": skipped}
    report = "".join(f"\n  {kind}: {', '.join(sorted(found))}" for kind, found in unused.items() if found)
    loaded = shared - faults["of another shape"]
    if not (loaded or (rebuilt and not tensors)) or (strict and any(faults.values())):
        if faults[_NOT_REBUILT]:
            advice = (
                "The file holds only the trainable weights, so the model must be built with the same frozen ones: from "
                f"the same base, and seeded if any are random. A checkpoint of the run holds them all.\n{advice}"
            )
        raise InputError(f"The weights in {source} do not fit the model:{report}\n{advice}")
    model.load_state_dict({name: tensors[name] for name in loaded}, strict=False)
    alike = len(rebuilt - faults[_NOT_REBUILT])
    verified = f"; {alike} frozen ones match its checksums" if alike else ""
    return f"Loaded {len(loaded)} of {len(own)} tensors from {source}{verified}{report}"
