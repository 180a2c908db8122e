"""From the settings to an encoder with its initial weights."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import timm
import torch
from timm.models import ResNet, VisionTransformer

from toolkit.common.errors import InputError
from toolkit.pretraining.features import evaluating
from toolkit.pretraining.models.encoder import Encoder, EncoderSpec, has_plain_stem
from toolkit.pretraining.models.resizing import resize_weights
from toolkit.pretraining.models.sources import Source, find_source, read_run
from toolkit.pretraining.settings import EncoderSettings
from toolkit.training.checkpoints.store import best_checkpoint
from toolkit.training.config.layers import resumed_facts, resumed_with
from toolkit.training.settings import RecipeConfig

_MAX_SMALL_STEM_SIDE = 64


def open_source(
    settings: EncoderSettings, facts: Mapping[str, Any] | None = None, cfg: RecipeConfig | None = None
) -> Source:
    """The architecture and the weights that `settings.name` stands for.

    With the `facts` of a trained run, whose weights the caller loads, nothing is read. Where `cfg` resumes a run and
    the source has gone, the checkpoint stands in for it.
    """
    if facts is not None:
        return Source(EncoderSpec.from_json(facts["encoder"]), trained=True)
    saved = resumed_facts(cfg, "encoder.name", "encoder") if cfg else {}
    size = settings.size or (EncoderSpec.from_json(saved["encoder"]).size if saved else None)
    try:
        source = find_source(settings.name, settings.pretrained, size)
        return replace(source, size=size or source.size)
    except InputError:
        if own := cfg and resumed_with(cfg, "encoder.name"):
            return read_run(own, resumed=True)
        raise


def make_encoder(settings: EncoderSettings, source: Source, trains: Literal["all", "prompts", "nothing"]) -> Encoder:
    """An encoder with every weight of the source, which is otherwise refused. What it does not train is frozen."""
    if source.trained:
        return Encoder(source.spec)
    spec = source.spec if source.resumed else _adapt(source, settings)
    if trains == "prompts" and not (spec.prompts and source.weights):
        raise InputError(
            "Prompt tuning freezes the encoder, so it needs prompts and trained weights. Set encoder.prompts=deep, "
            "and encoder.name to a pretrained ViT or a run folder."
        )
    if trains == "nothing" and spec.prompts and not source.spec.prompts:
        raise InputError(
            "New prompts would stay random, as nothing in the encoder is trained. Set encoder.prompts=null."
        )
    # Prompts that were resized along with their base cannot be rebuilt from that base in one step.
    keeps_base = (
        trains != "all" and spec.prompts and not (source.spec.prompts and spec.arguments != source.spec.arguments)
    )
    encoder = Encoder(replace(spec, base=spec.base if keeps_base else None), settings.drop_path, settings.checkpointing)
    if encoder.is_vit and any(side % encoder.patch_size for side in spec.size):
        nearest = [max(round(side / encoder.patch_size), 1) * encoder.patch_size for side in spec.size]
        raise InputError(
            f"Patches of {encoder.patch_size} do not tile {list(spec.size)}. Set encoder.size='{nearest}'."
        )
    if not encoder.is_vit:
        _check_size(encoder)
    if source.weights:
        _load(encoder, source, settings.name)
    encoder.pretrained = source.initialised or (bool(source.weights) and settings.pretrained is not False)
    encoder.origin = "weights of run.init_from" if source.initialised else encoder.origin
    encoder.requires_grad_(trains != "nothing")
    encoder.network.requires_grad_(trains == "all")
    return encoder


def trained_encoder(run: Path | None, best: bool) -> tuple[Encoder, Path]:
    """The encoder of a checkpoint, or a run's newest or `best`, for use; and the folder that it came from."""
    if run is None:
        raise InputError("This needs a trained run. Set run.dir to its folder.")
    source = read_run(run := (best and best_checkpoint(run)) or run)
    own_base = source.spec.base == str(run.resolve())
    encoder = Encoder(replace(source.spec, base=None) if own_base else source.spec)
    try:
        encoder.load_state_dict(source.weights)
    except RuntimeError:
        raise InputError(f"The weights of {run} are not those of its timm network. Use load_run or ONNX.") from None
    return encoder.requires_grad_(False).eval(), run


def _check_size(encoder: Encoder) -> None:
    try:
        with evaluating(encoder):
            encoder(torch.zeros(1, encoder.spec.channels, *encoder.spec.size))
    except (AssertionError, RuntimeError) as error:
        raise InputError(
            f"{encoder.spec.architecture} cannot take {list(encoder.spec.size)}: {error}. Change encoder.size."
        ) from None


def _load(encoder: Encoder, source: Source, name: str) -> None:
    weights = {key: tensor for key, tensor in source.weights.items() if not key.startswith("decoder.")}
    if encoder.prompts is not None:
        weights.setdefault("prompts", encoder.prompts.detach())
    try:
        encoder.load_state_dict(resize_weights(weights, source.spec, encoder.spec))
    except RuntimeError as error:
        raise InputError(f"The weights of {name} do not fit the encoder. Check the encoder settings. {error}") from None
    encoder.origin = f"weights of {name}"
    if source.spec.channels != encoder.spec.channels:
        encoder.origin += f", adapted from {source.spec.channels} to {encoder.spec.channels} channels"


def _adapt(source: Source, settings: EncoderSettings) -> EncoderSpec:
    spec, size = source.fitted or source.spec, settings.size or source.size or source.spec.size
    try:
        with torch.device("meta"):
            outline = timm.create_model(spec.architecture, **spec.arguments)
    except (RuntimeError, NotImplementedError):  # a few constructors read values, and are none of those below
        outline = torch.nn.Identity()
    is_vit, is_resnet = type(outline) is VisionTransformer, isinstance(outline, ResNet)

    def refuse(names: str, reason: str) -> None:
        for name in names.split():
            if getattr(settings, name) is not None:
                raise InputError(f"encoder.{name} {reason}. Set it to null, or choose another encoder.name.")

    if source.weights:
        refuse("width depth heads", f"would not fit the weights of {settings.name}")
        if settings.stem_stride not in (None, spec.stem_stride or 4):
            refuse("stem_stride", f"would not fit the weights of {settings.name}")
    if not is_vit:
        refuse("patch_size heads norm_eps pool prompts", "is for timm's plain vision transformers")
    if not (is_vit or is_resnet):
        refuse("width depth", "is for plain vision transformers and ResNets")
    if spec.prompts and settings.prompts not in (None, spec.prompts):
        refuse("prompts", f"differs from the {spec.prompts} prompts that {settings.name} has")

    changes: dict[str, Any] = {"img_size": list(size)} if "img_size" in spec.arguments else {}
    if is_vit:
        changes |= {"patch_size": settings.patch_size, "embed_dim": settings.width}
        changes |= {"depth": settings.depth, "num_heads": settings.heads}
    elif is_resnet:
        channels, layers = spec.arguments.get("channels", [1, 2, 4, 8]), spec.arguments.get("layers", [1] * 4)
        changes["channels"] = settings.width and [settings.width * each // channels[0] for each in channels]
        changes["layers"] = settings.depth and [settings.depth if blocks else 0 for blocks in layers]
    small = not source.weights and has_plain_stem(outline) and max(size) <= _MAX_SMALL_STEM_SIDE
    return replace(
        spec,
        arguments=spec.arguments | {key: value for key, value in changes.items() if value},
        size=size,
        norm_eps=settings.norm_eps or spec.norm_eps,
        stem_stride=settings.stem_stride or spec.stem_stride or (1 if small else 4),
        pool=settings.pool or spec.pool,
        prompts=spec.prompts or settings.prompts,
        prompt_count=spec.prompt_count or (settings.prompt_count if settings.prompts else 0),
    )
