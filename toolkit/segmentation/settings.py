"""The config sections that the package's functions take."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from toolkit.training.settings import AbsolutePath, Adjustable, InputSize, OneOrMore, ReaderVersion, Settings


def _as_mask_value(value: object) -> object:
    text = str(value).strip().lower()
    if text.isdecimal():
        return int(text)
    if len(text) == 7 and text[0] == "#" and set(text[1:]) <= set("0123456789abcdef"):
        return text
    raise ValueError("give a mask value, such as 255, or a colour in quotes, such as '#ff8000'")


def _as_ignore_index(value: object) -> object:
    return value if value == "auto" else None if value in (None, "none") else _as_mask_value(value)


Fraction = Annotated[float, Field(ge=0, le=1)]
Momentum = Annotated[float, Field(gt=0, lt=1)]
MaskValue = Annotated[int | str, BeforeValidator(_as_mask_value)]


class DataSettings(Settings):
    path: Adjustable[AbsolutePath | None] = None
    """A folder of images and masks in one of the usual layouts; by default generated shapes."""
    images: Adjustable[AbsolutePath | None] = None
    """The folder of training images, in place of data.path."""
    masks: Adjustable[AbsolutePath | None] = None
    """The folder of their masks."""
    val_images: Adjustable[AbsolutePath | None] = None
    """The folder of validation images."""
    val_masks: Adjustable[AbsolutePath | None] = None
    """The folder of their masks."""
    val_names: OneOrMore[str] = ()
    """Where the data has no validation split: patterns of the names to hold out, such as '[patient7_*]'."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.15
    """Without those too: the share of the images to hold out."""
    split_seed: NonNegativeInt = 0
    """Decides which ones. It is apart from run.seed, so that runs with different seeds can be compared."""
    labels: Literal["auto", "indices", "colors"] = "auto"
    """Whether a mask's labels are its stored numbers (grey values or palette indices) or its colours."""
    mask_threshold: PositiveInt | None = None
    """Read two classes from masks with soft or JPEG edges: values from this one up, and the rest."""
    ignore_index: Annotated[int | str | None, BeforeValidator(_as_ignore_index)] = "auto"
    """The mask value or '#rrggbb' colour of unlabelled pixels; null if there is none. auto asks when in doubt."""
    class_values: tuple[MaskValue, ...] | None = None
    """Each class's mask value or '#rrggbb' colour; by default all that the masks hold."""
    class_names: tuple[str, ...] | None = None
    """Each class's name, in the same order."""
    ignore_stray: Adjustable[bool] = False
    """Treat mask values that belong to no class as unlabelled, in place of refusing them."""
    size: InputSize | None = None
    """The network's input as [height, width] or one side, rounded up to 32s; by default the images', up to 512."""
    fit: Literal["letterbox", "crop"] = "letterbox"
    """letterbox scales each whole image into that size; crop trains on random windows of that size."""
    scale: PositiveFloat = 1.0
    """With crop: the factor by which images are resized, in training and in prediction."""
    crop_zoom: Annotated[float, Field(ge=1, le=8)] = 1.0
    """With crop: each window is enlarged or shrunk by a random factor of up to this."""
    rare_crops: Fraction = 0.0
    """With crop: the share of windows that are placed on a class, favouring rare ones."""
    cache_dir: Adjustable[AbsolutePath | None] = None
    """Where the scan and decoded samples are kept; by default plainloop/ in the user's cache folder."""
    cache_gb: Adjustable[NonNegativeFloat] = 20
    """The most that the decoded samples of this data may take. The others are decoded on each use."""
    reader_version: ReaderVersion = 2
    """1 reads the data as the first release did, and is kept by the runs that it stored (docs/formats.md)."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        for images, masks in (("images", "masks"), ("val_images", "val_masks")):
            if (getattr(self, images) is None) != (getattr(self, masks) is None):
                raise ValueError(f"set both data.{images} and data.{masks}, or neither")
        if self.path and self.images:
            raise ValueError("set either data.path, or data.images and data.masks; make the other null")
        if self.val_images and not (self.path or self.images):
            raise ValueError("data.val_images needs training data too: set data.images and data.masks")
        if self.fit != "crop" and (self.scale != 1 or self.crop_zoom != 1 or self.rare_crops):
            raise ValueError("data.scale, data.crop_zoom and data.rare_crops need data.fit=crop")
        for name in ("class_values", "class_names"):
            if (entries := getattr(self, name)) is not None and len(set(entries)) < max(len(entries), 2):
                raise ValueError(f"data.{name} needs at least two entries, and none twice")
        if self.mask_threshold and self.ignore_index not in ("auto", None):
            raise ValueError("data.mask_threshold puts every pixel into one of two classes; leave out ignore_index")
        if self.ignore_index in (self.class_values or ()):
            raise ValueError(f"{self.ignore_index} is both data.ignore_index and one of data.class_values")
        return self


class AugmentSettings(Settings):
    enabled: bool = True
    """false turns all of this section off."""
    shift: Fraction = 0.1
    """The chance of a shift by whole pixels, up to a fifth of each side."""
    flip_horizontal: Fraction = 0.5
    """The chance of swapping left and right."""
    flip_vertical: Fraction = 0.0
    """The chance of swapping top and bottom."""
    warp: Fraction = 0.0
    """The chance of a warp about the centre, within the next five limits."""
    warp_degrees: Annotated[float, Field(ge=0, le=180)] = 0.0
    """Rotation."""
    warp_scale: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Change of scale."""
    warp_shear_degrees: Annotated[float, Field(ge=0, le=30)] = 0.0
    """Shear."""
    warp_perspective: Annotated[float, Field(ge=0, le=0.4)] = 0.0
    """Perspective: the change of scale from the centre to the end of the longer side."""
    warp_shift: Fraction = 0.1
    """Translation, as a share of each side."""
    crop: Fraction = 0.1
    """The chance of cutting out a box with 60 to 100% of each side, and letterboxing that."""
    blur: Fraction = 0.1
    """The chance of a 5x5 box blur."""
    brightness: Fraction = 0.1
    """The chance of changing the brightness by up to 20%."""
    saturation: Fraction = 0.1
    """The chance of changing the saturation by up to 50%."""
    hsv: tuple[Fraction, Fraction, Fraction] = (0.015, 0.7, 0.4)
    """Every image's hue, saturation and value are multiplied by 1 plus or minus up to these."""
    cutout: Fraction = 0.0
    """The chance of painting 31 boxes over the image. The mask stays."""
    multi_scale: bool = False
    """Give each step its own input size, from 0.6 to 1.2 times data.size."""

    @model_validator(mode="after")
    def _refuse_idle_limits(self) -> Self:
        for name, field in type(self).model_fields.items():
            if name.startswith("warp_") and getattr(self, name) != field.default and not self.warp:
                raise ValueError(f"augment.{name} does nothing while augment.warp is 0; give that a chance, such as 1")
        return self


class OptimizerSettings(Settings):
    kind: Literal["sgd", "adam", "adamw"] = "adamw"
    """sgd (with Nesterov momentum), adam or adamw."""
    lr: PositiveFloat = 3e-3
    """Peak learning rate."""
    momentum: Momentum = 0.9
    """SGD's momentum, or Adam's first beta."""
    weight_decay: NonNegativeFloat | None = None
    """For weights, not norm scales or biases. By default 0.05 with adamw; 0 where it is added to the gradient."""
    reference_batch_size: PositiveInt | None = None
    """If set, lr and weight_decay hold for this batch size, and are scaled in proportion to batch_size."""
    backbone_lr_factor: NonNegativeFloat = 0.3
    """Multiplies the learning rate of a pretrained backbone."""
    schedule: Literal["linear", "cosine", "one_cycle"] = "linear"
    """linear or cosine, down to 1% of the peak; or one_cycle, which peaks at 30% of the run while the momentum dips."""
    warmup_steps: NonNegativeInt = 50
    """Steps in which all moves from its first value onto that curve; at most a third of the run."""
    first_bias_lr: NonNegativeFloat = 0.2
    """SGD only: the biases' rate at the first step. All other rates start at 0."""
    first_momentum: Momentum = 0.95
    """SGD only: the momentum at the first step."""
    first_batch_size: PositiveInt | None = None
    """If set, the batch starts at this size and grows to batch_size in multiples of it."""


class PredictSettings(Settings):
    overlays: bool = True
    """Whether predict writes a blended picture beside each mask."""
    tta: bool = False
    """Average over three scales, with the flips that training used. This and the keys below apply to validation too."""
    window: InputSize | None = None
    """Slide a window of this size over each image. By default a run on crops uses data.size, and others letterbox."""
    scale: PositiveFloat | None = None
    """Resize each image by this factor before sliding the window; by default data.scale."""
    overlap: Annotated[float, Field(ge=0, le=0.75)] = 0.25
    """The least share of a window that the next one repeats."""
