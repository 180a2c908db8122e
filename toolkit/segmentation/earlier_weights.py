"""What trained weights assume of new data: the window of its values, and the order of its classes."""

import json
import warnings
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import nn

from toolkit.common.errors import InputError
from toolkit.data.layouts import some
from toolkit.data.names import clean_name
from toolkit.images.intensity import Intensity
from toolkit.segmentation.data.labelled import LabelledImages
from toolkit.segmentation.data.labels.classes import Classes, show_value
from toolkit.segmentation.models.backbone import read_backbone_config
from toolkit.training.checkpoints.sources import resumed_checkpoint
from toolkit.training.checkpoints.store import read_manifest
from toolkit.training.checkpoints.weights import read_weights
from toolkit.training.config.layers import recipe_name
from toolkit.training.settings import RecipeConfig, RunSettings

_OTHER_UNITS = 0.02  # of the range that two windows span, the share that both cover


def keep_window(data: LabelledImages, cfg: RecipeConfig, backbone: str | None = None) -> LabelledImages:
    """`data` in the window of the weights that training starts from: resumed, run.init_from's or the `backbone`'s."""
    reader, scanned = data.reader, data.reader.intensity
    source: Any
    if checkpoint := resumed_checkpoint(cfg.run, recipe_name(type(cfg))):
        facts, source = read_manifest(checkpoint)["facts"], None
    elif source := cfg.run.init_from:
        facts = read_weights(source, needs_frozen=False)[1].get("facts", {})
    else:
        facts, source = json.loads((backbone and scanned and read_backbone_config(backbone)) or "{}"), backbone
    earlier = Intensity.of_run(facts)
    if not (earlier and reader.settings) or earlier.channels != (scanned.channels if scanned else 3):
        return data
    if reader.settings.window or facts.get("image kind", reader.kind) != reader.kind:
        if source and not (scanned and (scanned.low, scanned.high) == (earlier.low, earlier.high)):
            warnings.warn(f"{source} was trained in another window, {_as_setting(earlier)}.", stacklevel=1)
        return data
    if source and scanned:
        lows, highs = np.array([earlier.low, scanned.low]), np.array([earlier.high, scanned.high])
        shared = (highs.min(0) - lows.max(0)).clip(0)
        if (shared < _OTHER_UNITS * (highs.max(0) - lows.min(0))).any():
            raise InputError(
                f"The images have other values than those on which {source} was trained. Convert them to its units, "
                f"or set one of:\n  '{_as_setting(earlier)}' (the weights')\n  '{_as_setting(scanned)}' (the images')"
            )
        if (shared < 0.5 * (highs[1] - lows[1])).any():
            warnings.warn(
                f"The window of {source} clips much of the images' range. To keep it all, set "
                f"'{_as_setting(scanned)}'.",
                stacklevel=1,
            )
    notes = [*data.notes, f"The window is that of {source}. data.window sets another."] if source else data.notes
    return replace(data, reader=replace(reader, intensity=earlier), notes=notes)


def _as_setting(intensity: Intensity) -> str:
    ranges = (f"[{low:.9g},{high:.9g}]" for low, high in zip(intensity.low, intensity.high, strict=True))
    return f"data.window=[{','.join(ranges)}]"


@torch.no_grad()
def match_classes(network: nn.Module, data: LabelledImages, cfg: RecipeConfig) -> RunSettings:
    """Where run.init_from has other classes or another order, load each class's own outputs into the `network`.

    Returns `cfg.run` with those weights in `init_skip`, so that `Run` loads only the others. Adds a note to `data`.
    """
    run = cfg.run
    layers: Any = getattr(network, "class_layers", ())
    if not run.init_from or resumed_checkpoint(run, recipe_name(type(cfg))):
        return run
    tensors, about = read_weights(run.init_from, needs_frozen=False)
    if not isinstance(saved := about.get("facts", {}).get("classes"), dict):
        return run
    earlier, classes = Classes.from_json(saved), data.classes
    matches = _matches(earlier, classes)
    own = {name: tensor for name, tensor in network.state_dict().items() if name.startswith(layers)}
    unchanged = len(earlier) == len(classes) and list(matches.values()) == list(range(len(classes)))
    if not (unchanged or layers or run.init_skip):
        raise InputError(
            f"{run.init_from} has other classes or another order. Leave the output layer out with run.init_skip, or "
            "give the network class_layers, as SmpNetwork has."
        )
    if (
        unchanged
        or not layers
        or any(name not in tensors or fnmatchcase(name, skip) for name in own for skip in ("", *run.init_skip))
    ):
        return run
    new, old = (torch.tensor(list(indices), dtype=torch.long) for indices in (matches.keys(), matches.values()))
    for name, tensor in own.items():
        rows = tensors[name][old].to(tensor)
        if name == f"{layers[-1]}weight" and getattr(network, "mixes_classes", True):  # its inputs are classes too
            mixed = tensor[new].zero_().unflatten(1, (-1, len(classes)))
            mixed[:, :, new] = rows.unflatten(1, (-1, len(earlier)))[:, :, old]
            rows = mixed.flatten(1, 2)
        if rows.shape[1:] != tensor.shape[1:]:  # another network, as `Run` will say
            return run
        tensor[new] = rows
    fresh = [name for index, name in enumerate(classes.names) if index not in matches]
    anew = f" These start anew: {some(fresh, 6)}" if fresh else ""
    data.notes.append(f"{len(matches)} classes take their outputs from their namesakes in {run.init_from}.{anew}")
    return run.model_copy(update={"init_skip": (*run.init_skip, *own)})


def _matches(earlier: Classes, classes: Classes) -> dict[int, int]:
    """For each class that the earlier run knew, its index there. Classes that have no names go by their mask values."""
    named = all(
        tuple(each.names) != tuple(show_value(v, each.by_color) for v in each.values) for each in (earlier, classes)
    )
    before, now = (
        [clean_name(name).casefold() for name in each.names] if named else list(map(str, each.values))
        for each in (earlier, classes)
    )
    if len(before) == len(now):  # a class that has only another name or value keeps its place
        now = [old if new not in before and old not in now else new for old, new in zip(before, now, strict=True)]
    return {index: before.index(key) for index, key in enumerate(now) if key in before}
