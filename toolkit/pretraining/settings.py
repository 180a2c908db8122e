"""The config sections that the pre-training recipes and the classifier share."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import timm
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from toolkit.training.settings import AbsolutePath, Adjustable, InputSize, ReaderVersion, Settings

BelowOne = Annotated[float, Field(ge=0, lt=1)]


class DataSettings(Settings):
    path: Adjustable[AbsolutePath | None] = None
    """A folder of images, flat or in class folders, with or without train/, val/ and test/; by default textures."""
    val_fraction: BelowOne = 0.1
    """Where the data has neither val/ nor test/: the share of the images to hold out, up to 5,000."""
    train_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the training images to use, taken evenly from all classes."""
    split_seed: NonNegativeInt = 0
    """Decides both. It is apart from run.seed, so that runs with different seeds can be compared."""
    stored_size: InputSize | None = None
    """Images are resized to this before they are cropped; by default their own, up to twice the encoder's."""
    memory_gb: Adjustable[NonNegativeFloat] = 2
    """A split that fits into this is decoded once and kept. A larger one is read from disk, by run.workers."""
    reader_version: ReaderVersion = 2
    """1 reads the data as the first release did, and is kept by the runs that it stored (docs/formats.md)."""


class EncoderSettings(Settings):
    name: str = "mini_vit"
    """micro_vit, mini_vit, mini_resnet, a timm name, a hub repository or its folder, a run folder, or an export."""
    pretrained: bool | None = None
    """Whether to take its weights. By default it does, unless the name is a bare architecture such as resnet18."""
    size: InputSize | None = None
    """Its input, as [height, width] or one side; by default the one that it was made for."""
    patch_size: PositiveInt | None = None
    """A ViT's patch side. Pretrained patch weights are resampled."""
    width: PositiveInt | None = None
    """From scratch only: a ViT's token width, or the channels of a ResNet's first stage."""
    depth: PositiveInt | None = None
    """From scratch only: a ViT's blocks, or those in each stage of a ResNet."""
    heads: PositiveInt | None = None
    """From scratch only: a ViT's attention heads."""
    stem_stride: Annotated[int, Field(ge=1, le=4)] | None = None
    """A ResNet's stem: 4 is its own; 1 or 2 is a 3x3 convolution alone. A new timm one up to 64 pixels gets 1."""
    norm_eps: PositiveFloat | None = None
    """A ViT's LayerNorm epsilon; by default its own."""
    pool: Literal["own", "mean"] | None = None
    """A ViT's feature: its own (usually the class token) or the mean of its patch tokens; by default as in its run."""
    drop_path: BelowOne = 0.0
    """Stochastic depth, at the last block."""
    prompts: Literal["shallow", "deep"] | None = None
    """Add learned tokens to a ViT, before its first block or before each. Prompts that it has already are kept."""
    prompt_count: PositiveInt = 20
    """How many, if they are new."""
    checkpointing: Adjustable[bool] = False
    """Recompute activations in the backward pass, which saves memory and costs time."""

    @field_validator("name")
    @classmethod
    def _pin_folder(cls, name: str) -> str:
        """Saved settings must mean the same from another working directory."""
        folder = Path(name).expanduser()
        is_model = timm.is_model(name) or name in ("micro_vit", "mini_vit", "mini_resnet")
        return str(folder.absolute()) if name and folder.is_dir() and not is_model else name


class DecoderSettings(Settings):
    kind: Literal["transformer", "u2net"] = "transformer"
    """transformer, or u2net: an image-to-image network, which export writes out for segment.py."""
    width: Annotated[int, Field(gt=0, multiple_of=4)] = 64
    """Its token width, or U²-Net's channels per stage."""
    depth: PositiveInt = 2
    """The transformer's blocks."""
    heads: PositiveInt = 2
    """Its attention heads."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.kind == "transformer" and self.width % self.heads:
            raise ValueError(f"{self.heads} heads cannot share a width of {self.width}")
        return self


class OptimizerSettings(Settings):
    kind: Literal["adamw", "adam", "sgd", "lars"] = "adamw"
    """adamw, adam, sgd or lars."""
    lr: PositiveFloat = 1e-3
    """Peak learning rate."""
    reference_batch_size: PositiveInt | None = 256
    """lr holds for this batch size, and is scaled in proportion to batch_size; null takes lr as it is."""
    weight_decay: NonNegativeFloat = 0.05
    """For all but biases and other one-dimensional parameters."""
    momentum: BelowOne = 0.9
    """The momentum of SGD and LARS, or Adam's first beta."""
    beta2: BelowOne = 0.95
    """Adam's second beta."""
    lars_trust: PositiveFloat = 0.001
    """LARS scales each weight's update to this share of the weight's norm."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each of the encoder's blocks gets this share of the rate of what follows it."""
    schedule: Literal["cosine", "steps"] = "cosine"
    """After the warm-up: cosine, down to final_factor; or steps, by drop_factor every drop_epochs."""
    warmup_fraction: BelowOne = 0.1
    """The share of the run over which the rate climbs from 0."""
    final_factor: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the peak rate at which the cosine ends."""
    drop_epochs: PositiveFloat = 15
    """Epochs between the steps."""
    drop_factor: Annotated[float, Field(gt=0, le=1)] = 0.2
    """What each of them multiplies the rate by."""


class MonitorSettings(Settings):
    images: PositiveInt = 10_000
    """The most images to take from each split."""
    neighbours: PositiveInt = 20
    """kNN's k."""
    temperature: PositiveFloat = 0.07
    """A neighbour's vote is exp(cosine similarity / this)."""
    previews: NonNegativeInt = 6
    """How many held-out images the previews of MAE and the puzzle show."""

    @property
    def scoring(self) -> dict[str, Any]:
        """For `Run`: the settings on which the scores depend."""
        return self.model_dump(exclude={"previews"})
