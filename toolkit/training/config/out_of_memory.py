"""Which of a recipe's settings help when the GPU's memory runs out. A copied recipe keeps those that it still has."""

import json
from typing import Any

import torch

from toolkit.training.settings import RecipeConfig, flatten, marked_keys

_HEADING = "The GPU ran out of memory."

# Each key's direction, and the value at which it has no more to give.
_IN_TRAINING: dict[str, tuple[str, Any]] = {
    "microbatch_size": ("lower", 1),
    "checkpointing": ("turn on", True),
    "encoder.checkpointing": ("turn on", True),
    "stream": ("turn on", True),
    "predict.window": ("lower", ...),  # for validation
    "rays_per_image": ("lower", 1),
    "data.downscale": ("raise", ...),
    "data.size": ("lower", ...),
    "encoder.size": ("lower", ...),
    "clip.size": ("lower", ...),
    "denoised_frames": ("lower", 1),
}
_IN_OTHER_VERBS: dict[str, tuple[str, Any]] = {
    "predict.window": ("lower", ...),
    "output.batch_size": ("lower", 1),
    "decoding.frames": ("lower", 1),
}


def advise_if_out_of_memory(error: BaseException, cfg: RecipeConfig, training: bool = True) -> None:
    """Add the advice to the error, once, as a note with which its traceback ends."""
    if _is_out_of_memory(error) and not any(note.startswith(_HEADING) for note in getattr(error, "__notes__", ())):
        error.add_note(_advice(cfg, _IN_TRAINING if training else _IN_OTHER_VERBS))


def _is_out_of_memory(error: BaseException) -> bool:
    """Only PyTorch's allocator raises the dedicated error. The driver and cuBLAS allocate for themselves."""
    said = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    )
    return said or isinstance(error, torch.OutOfMemoryError)


def _advice(cfg: RecipeConfig, remedies: dict[str, tuple[str, Any]]) -> str:
    values, adjustable = flatten(cfg.model_dump(mode="json")), marked_keys(type(cfg), "adjustable")
    steps = {
        key: f"{direction} {key} (now {json.dumps(values[key])})"
        for key, (direction, limit) in remedies.items()
        if key in values and values[key] != limit
    }
    lines = [_HEADING]
    if harmless := [step for key, step in steps.items() if key in adjustable]:
        lines.append(f"  For the same run: {', '.join(harmless)}.")
    if others := [step for key, step in steps.items() if key not in adjustable]:
        lines.append(f"  For a new run, as these change the method: {', '.join(others)}.")
    return "\n".join([*lines, "  nvidia-smi shows whether another program holds part of the memory."])
