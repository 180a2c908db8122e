"""The config sections of the three video recipes."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from toolkit.training.settings import AbsolutePath, Adjustable, InputSize, ReaderVersion, Settings


def _pin_path(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if name and path.exists() else name


Chance = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Widths = Annotated[tuple[Annotated[int, Field(gt=0, multiple_of=8)], ...], Field(min_length=1)]
ModelName = Annotated[str, AfterValidator(_pin_path)]
"""A hub name, or a path, which must mean the same from another working directory."""
Format = Literal["mp4", "gif", "png", "strip", "sheet"]
_one_or_more = BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
TIMESTEPS = 1000


class DataSettings(Settings):
    path: Adjustable[AbsolutePath | None] = None
    """A folder of video files or of frame folders, at any depth; by default generated clips of moving discs."""
    captions: Adjustable[AbsolutePath | None] = None
    """A CSV, JSON Lines or JSON table of captions; by default metadata.csv, metadata.jsonl or captions.json."""
    folder_fps: PositiveFloat | None = None
    """The rate at which frame folders were recorded; by default clip.fps, so that each image is used once."""
    val_list: Adjustable[AbsolutePath | None] = None
    """A JSON list, or a text file with one a line, of the videos to hold out."""
    val_fraction: BelowOne = 0.1
    """The share of the videos to hold out, where no table, folder or list names them."""
    split_seed: NonNegativeInt = 0
    """Decides which. It is apart from run.seed, so that all three stages hold out the same videos."""
    phases: PositiveInt = 1
    """How many clips start within one frame interval. More give more clips, and a cache that much larger."""
    mirror: bool = False
    """Swap left and right in half of the training samples. It doubles the cache."""
    sample_by: Literal["clips", "videos"] = "clips"
    """An epoch holds every possible clip, or one random clip of each video."""
    cache_dir: Adjustable[AbsolutePath | None] = None
    """Where frames, latents and text embeddings are kept; by default ~/.cache/plainloop/video."""
    reader_version: ReaderVersion = 2
    """1 reads the data as the first release did, and is kept by the runs that it stored (docs/formats.md)."""

    def as_words(self) -> list[str]:
        """The overrides that give the next stage the same data and split."""
        return [f"data.{key}={value}" for key, value in self.model_dump(exclude_defaults=True).items()]


class ClipSettings(Settings):
    size: InputSize = (32, 32)
    """[height, width] or one side. Each frame's largest central part of that shape is resized to it."""
    frames: PositiveInt = 16
    """Frames in a clip."""
    fps: Annotated[float, Field(gt=0, le=240)] = 8
    """Their rate. Videos are sampled by timestamp."""


class ConditionSettings(Settings):
    kind: Literal["captions", "classes", "none"] | None = None
    """captions, through a frozen text encoder; classes; or none. By default classes, or a generator's decoder's."""
    text_encoder: Adjustable[ModelName | None] = None
    """A CLIP, T5 or BERT-like model, or Stable Diffusion, as a hub name or folder; by default all-MiniLM-L6-v2."""
    tokens: Annotated[int, Field(ge=3)] = 32
    """Captions are padded or cut to this many tokens."""


class EncoderSettings(Settings):
    kind: Literal["cosine", "query", "average"] = "cosine"
    """cosine stacks the key frames' cosine transform. query, and average without its query frame, attend over time."""
    key_frames: Annotated[int, Field(ge=2)] = 4
    """How many, spread evenly from the clip's first frame to its last."""
    key_stride: PositiveInt | None = None
    """Take them this many frames apart instead."""
    widths: Widths = (64,)
    """Channels of each level. Each level after the first halves the global code's resolution."""
    code_channels: PositiveInt = 8
    """Channels of the global code."""


class ControlSettings(Settings):
    kind: Literal["mixture", "stages"] = "mixture"
    """mixture blends maps of the code by fixed cosines of the position. stages has a block per level of the UNet."""
    basis: PositiveInt = 6
    """How many maps the mixture has."""
    only_middle: bool = False
    """Control only the UNet's middle block, as ControlNet's only_mid_control does."""

    @model_validator(mode="after")
    def _check_basis(self) -> Self:
        if self.kind != "mixture" and self.basis != type(self).model_fields["basis"].default:
            raise ValueError("basis is for kind=mixture. Leave it out")
        return self


class UNetSettings(Settings):
    name: ModelName | None = None
    """Stable Diffusion, or a UNet2DConditionModel alone, as a hub name or folder; by default a new one."""
    widths: Widths = (32, 64)
    """A new one's channels at each level. All levels but the last have attention."""
    depth: PositiveInt = 1
    """Its residual blocks at each level."""
    heads: PositiveInt = 4
    """Its attention heads."""
    context_width: PositiveInt = 64
    """The width of the tokens that it attends to."""
    lock: Literal["none", "all_but_up", "all"] = "none"
    """What of it is not trained. ControlNet's sd_locked=true is all, and sd_locked=false is all_but_up."""
    unlock: Annotated[tuple[str, ...], _one_or_more] = ()
    """Patterns of its weights that are trained despite the lock, such as [*attn2*]."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        shape = ("widths", "depth", "heads", "context_width")
        if self.name and (
            given := [key for key in shape if getattr(self, key) != type(self).model_fields[key].default]
        ):
            raise ValueError(f"{given[0]} is for a new UNet, but name loads one. Leave one of them out")
        if any(width % self.heads for width in self.widths):
            raise ValueError(f"{self.heads} heads cannot share the widths {list(self.widths)}")
        if self.unlock and self.lock == "none":
            raise ValueError("unlock needs a lock. Set lock=all")
        return self


class TransformerSettings(Settings):
    width: Annotated[int, Field(gt=0, multiple_of=4)] = 128
    """The width of its tokens."""
    depth: PositiveInt = 3
    """Its blocks."""
    heads: PositiveInt = 4
    """Its attention heads."""
    patch_size: PositiveInt = 2
    """The side of the part of a global code that one token covers."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads cannot share a width of {self.width}")
        return self


class DiffusionSettings(Settings):
    prediction: Literal["velocity", "noise"] = "velocity"
    """What the network predicts: velocity (v), or noise as Stable Diffusion 1 does."""
    timesteps: Literal["high", "uniform"] = "high"
    """high draws training timesteps as the square root of a uniform number, which favours much noise."""
    betas: tuple[Annotated[float, Field(gt=0, lt=0.1)], Annotated[float, Field(gt=0, lt=0.1)]] = (0.00085, 0.012)
    """The first and the last of 1,000 variances, whose square roots are evenly spaced."""


class AugmentSettings(Settings):
    reverse: Chance = 0.0
    """The chance of playing a clip backwards."""
    shift: Chance = 0.0
    """The chance of moving it sideways by up to one latent cell."""
    mix: Chance = 0.0
    """The chance of mixing and offsetting its latent channels."""


class OptimizerSettings(Settings):
    lr: PositiveFloat = 2e-3
    """AdamW's peak learning rate."""
    reference_batch_size: PositiveInt | None = None
    """If set, lr holds for this batch size, and is scaled in proportion to batch_size."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's decay, on all parameters."""
    beta2: BelowOne = 0.99
    """Its second beta."""
    warmup_steps: NonNegativeInt = 30
    """Steps over which the rate climbs."""
    cooldown_fraction: Chance = 0.5
    """The share of the run, at its end, over which the rate falls linearly to 0."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are clipped to this norm."""


class SolverSettings(Settings):
    solver: Literal["ddim", "ddpm", "dpm"] = "ddim"
    """ddim, ddpm, or dpm for DPM-Solver++ of second order."""
    steps: Annotated[int, Field(gt=0, le=TIMESTEPS)] = 20
    """Exactly how often the network is called."""
    spacing: Literal["trailing", "leading"] = "trailing"
    """trailing starts at timestep 999. leading ends at 1, as Stable Diffusion 1 does."""


class CodeSampling(SolverSettings):
    scale: NonNegativeFloat | None = None
    """The generator's guidance, where 1 is none; by default 3 if it has a condition and was trained with dropout."""


class FrameSampling(SolverSettings):
    steps: Annotated[int, Field(gt=0, le=TIMESTEPS)] = 10
    video_scale: NonNegativeFloat = 0
    """The decoder's guidance towards the global code, where 0 is none."""
    text_scale: NonNegativeFloat = 1
    """Its guidance towards the condition and the code together, where 1 is none."""
    shared_noise: bool = True
    """Give all frames of a clip the same noise, which prevents flicker."""
    frames: PositiveInt | None = None
    """How many frames to draw over the clip's duration; by default as in training."""


class OutputSettings(Settings):
    formats: Annotated[tuple[Format, ...], _one_or_more, Field(min_length=1)] = ("mp4",)
    """Any of mp4, gif, png (a folder of frames), strip (a picture for each clip) and sheet (one for each batch)."""
    seed: NonNegativeInt = 0
    """A clip's noise depends only on this and on its number."""
    batch_size: PositiveInt = 8
    """Clips that each process draws at once."""
    part: Annotated[str, Field(pattern=r"^[1-9]\d*/[1-9]\d*$")] = "1/1"
    """k/N draws every Nth clip, from the kth on, so that N commands can share one folder."""

    @model_validator(mode="after")
    def _check_part(self) -> Self:
        if self.share[0] >= self.share[1]:
            raise ValueError(f"there is no part {self.part}. Parts count from 1 to N")
        return self

    @property
    def share(self) -> tuple[int, int]:
        """The first clip's number, and the distance to the next."""
        index, count = map(int, self.part.split("/"))
        return index - 1, count


class MonitorSettings(Settings):
    clips: PositiveInt = 32
    """The most held-out clips to score."""
    previews: NonNegativeInt = 4
    """How many clips a preview shows."""
