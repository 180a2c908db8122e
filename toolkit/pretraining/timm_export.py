"""An encoder, or a classifier with its head and its label names, as a folder that `timm.create_model` loads."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from toolkit.common.errors import InputError
from toolkit.common.results import Results, check_out
from toolkit.images.intensity import Intensity
from toolkit.pretraining.models.building import trained_encoder
from toolkit.pretraining.models.encoder import Encoder
from toolkit.pretraining.models.sources import PROMPTS_FILE, magnitude
from toolkit.training.checkpoints.state_files import save_tensors
from toolkit.training.checkpoints.store import WHOLE_WEIGHTS_VERSION
from toolkit.training.checkpoints.weights import read_weights
from toolkit.training.report.model_card import CARD, ModelCard

_WEIGHTS_FILE, _DECODER_FILE = "model.safetensors", "decoder.safetensors"
_LOADING = 'import timm\nimport torch\n\nmodel = timm.create_model("local-dir:FOLDER", pretrained=True).eval()'


def export_encoder(run: Path | None, out: Path | None, accelerator: Accelerator, best: bool = False) -> None:
    """Write a run's encoder into the folder `out`, by default its export/; after prompt tuning, only its prompts."""
    encoder, source = trained_encoder(run, best)
    assert run is not None
    out, spec, (tensors, about) = out or run / "export", encoder.spec, read_weights(source)
    if not accelerator.is_main_process:
        return

    def part(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    head = {f"head.{name}": tensor for name, tensor in part("head.").items()}
    files = {
        _WEIGHTS_FILE: {} if spec.base else _timm_weights(encoder),
        PROMPTS_FILE: {} if encoder.prompts is None else {"prompts": encoder.prompts, **head},
        _DECODER_FILE: part("decoder.network."),
    }
    own = {
        "format_version": WHOLE_WEIGHTS_VERSION,
        "encoder": replace(spec, weight_rms=None).to_json(),  # a run that starts from it measures its own
        "magnitude": magnitude(encoder.state_dict()),
    }
    config: dict[str, Any] = {"plainloop": own}
    config = config if spec.base else _timm_config(encoder) | config
    # Another encoder's export elsewhere may be the base of somebody's prompts.
    ours = out.resolve() == run.resolve() / "export" or _holds(out / "config.json", config)
    if out.is_file() or (out.is_dir() and any(out.iterdir()) and not ours):
        raise InputError(f"{out} is not empty, so files might be lost. Set out to a new folder.")
    results = Results(out, "encoder")
    for name in ("config.json", *files):
        check_out(out / name, run)
    results.write_json(out / "config.json", config)
    results.remove(*(out / name for name, weights in files.items() if not weights))
    for name in filter(files.get, files):
        with results.writing(out / name) as partial:
            save_tensors(partial, files[name], {"format": "pt"})
    card = ModelCard.of_weights(run, about)
    if not spec.base:
        return _explain(encoder, card, results, "image-feature-extraction")
    usage = 'from toolkit.recipes import classify\n\nclassify.train(classify.Config(encoder={"name": "FOLDER"}))'
    notes = ["These are prompts alone. `config.json` names the weights that they need, by their path if local."]
    card.write(results, out / CARD, "plainloop", "image-feature-extraction", usage, notes)
    print(f"The prompts of step {card.step} for {spec.base} are in {out}. Use them with encoder.name={out}")


def export_timm(encoder: Encoder, head: nn.Module, run: Path, out: Path | None, best: bool = False) -> None:
    """Write the `run`'s encoder and its affine `head` into the folder `out`, by default export-timm/ in the run."""
    if encoder.prompts is not None:
        raise InputError("timm does not apply prompts, so it would give other answers. Set export.format=onnx.")
    out, card = out or run / "export-timm", ModelCard.of_run(run, best)
    if out.is_file():
        raise InputError(f"out={out} is a file, but timm loads a folder. Name a folder.")
    results, classes = Results(out, "timm classifier"), card.facts["classes"]
    results.check_replaceable(out / "config.json", out / _WEIGHTS_FILE)

    config = _timm_config(encoder)
    config.update(num_classes=len(classes), label_names=classes)
    config["pretrained_cfg"]["num_classes"] = len(classes)
    if encoder.spec.intensity:
        config["intensity"] = encoder.spec.intensity.to_json()
    theirs = timm.create_model(config["architecture"], num_classes=len(classes), **config["model_args"])
    tensors = _with_head(theirs, _timm_weights(encoder), *_affine_map(head, encoder))
    with results.writing(out / _WEIGHTS_FILE) as partial:
        save_tensors(partial, tensors, {"format": "pt"})
    results.write_json(out / "config.json", config)
    _explain(encoder, card, results, "image-classification", classes)


def _holds(path: Path, config: dict[str, Any]) -> bool:
    return path.is_file() and path.read_bytes().split() == json.dumps(config, indent=2).encode().split()


def _timm_weights(encoder: Encoder) -> dict[str, Tensor]:
    weights = encoder.network.state_dict()
    if encoder.spec.stem_stride != 4:  # as the middle of the 7x7 kernel that timm builds
        weights["conv1.weight"] = F.pad(weights["conv1.weight"], (2, 2, 2, 2))
    return weights


def _timm_config(encoder: Encoder) -> dict[str, Any]:
    spec, own = encoder.spec, encoder.network.pretrained_cfg
    about = {key: own[key] for key in ("first_conv", "classifier", "fixed_input_size") if key in own}
    if spec.channels != 3:  # timm 1.0.22 takes a named stem for RGB, fails to adapt it, and starts it anew
        about.pop("first_conv", None)
    about |= {"input_size": [spec.channels, *spec.size], "mean": spec.mean, "std": spec.std, "num_classes": 0}
    about |= {"interpolation": "bicubic", "crop_pct": 1.0}
    arguments = dict(spec.arguments)
    if spec.pool == "mean":
        arguments |= {"global_pool": "avg", "fc_norm": any(True for _ in encoder.network.fc_norm.parameters())}
    return {"architecture": spec.architecture, "num_classes": 0, "model_args": arguments, "pretrained_cfg": about}


def _explain(encoder: Encoder, card: ModelCard, results: Results, task: str, classes: Sequence[str] = ()) -> None:
    """Say how to load the folder, in its card and on the screen, with lines for what config.json cannot describe."""
    spec, out, intensity, lines, caveats = encoder.spec, results.folder, Intensity.of_run(card.facts), [], []
    if spec.stem_stride != 4:
        lines.append(f"model.maxpool, model.conv1.stride = torch.nn.Identity(), {(spec.stem_stride,) * 2}")
    if spec.norm_eps and spec.norm_eps != 1e-6:
        lines += ["for norm in model.modules():", "    if isinstance(norm, torch.nn.LayerNorm):"]
        lines.append(f"        norm.eps = {spec.norm_eps}")
    if lines:
        caveats.append("timm cannot describe this network, and gives other answers without all of the lines above.")
    if spec.prompts:
        caveats.append("timm does not apply this encoder's prompts, in `prompts.safetensors`. encoder.name does.")
    height, width = spec.size
    unit = intensity and f"clip((x − low) / (high − low), 0, 1) with low = {intensity.low}, high = {intensity.high}"
    notes = [
        f"The input is an image's largest centre crop, resized bicubically to {height} rows and {width} columns.",
        f"Values x become {unit or 'x / 255'}, and are then standardised by `mean` and `std` in `pretrained_cfg`.",
    ]
    usage = [_LOADING, *lines, *['classes = model.pretrained_cfg["label_names"]'] * bool(classes)]
    card.write(results, out / CARD, "timm", task, "\n".join(usage), notes + caveats, classes)
    print(f"The {'classifier' if classes else 'encoder'} of step {card.step} is in {out}. Load it with")
    print(f"  model = timm.create_model({f'local-dir:{out}'!r}, pretrained=True)", *lines, sep="\n  ")
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=1)


@torch.no_grad()
def _affine_map(head: nn.Module, encoder: Encoder) -> tuple[Tensor, Tensor]:
    """W and b with head(x) = W x + b, which fold a linear probe's standardisation in."""
    points = torch.zeros(1, encoder.width), torch.eye(encoder.width), torch.linspace(-2, 3, encoder.width)[None]
    state = {name: tensor.double().cpu() for name, tensor in head.state_dict().items()}
    bias, columns, other = (torch.func.functional_call(head, state, each.double()) for each in points)
    if not torch.allclose(points[2].double() @ (columns - bias) + bias, other, atol=1e-6):
        raise InputError("timm's heads are linear, and this classifier's is not. Set export.format=onnx.")
    return (columns - bias).T.float().contiguous(), bias[0].float()


def _with_head(theirs: nn.Module, tensors: dict[str, Tensor], weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """A head may be a 1x1 convolution. A distilled network averages two, as its features average their inputs."""
    own = theirs.state_dict()
    head = {name: weight if name.endswith(".weight") else bias for name in own.keys() - tensors.keys()}
    plain = all(tensor.shape == own[name].shape[:2] for name, tensor in head.items())
    kinds = {name.rpartition(".")[2] for name in head}
    if not (plain and kinds == {"weight", "bias"} and tensors.keys() <= own.keys()):
        raise InputError(f"timm's {type(theirs).__name__} has no plain linear head. Set export.format=onnx.")
    return tensors | {name: tensor.reshape(own[name].shape).clone() for name, tensor in head.items()}
