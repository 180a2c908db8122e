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

from toolkit.training.settings import AbsolutePath, Adjustable, Formerly, InputSize, OneOrMore, ReaderVersion, Settings


def _as_mask_value(value: object) -> object:
    text = str(value).strip().lower()
    if text.isdecimal():
        return int(text)
    if len(text) == 7 and text[0] == "#" and set(text[1:]) <= set("0123456789abcdef"):
        return text
    raise ValueError("give a mask value, such as 255, or a colour in quotes, such as '#ff8000'")


def _as_ignore_index(value: object) -> object:
    return value if value == "auto" else None if value in (None, "none") else _as_mask_value(value)


def _as_ranges(value: object) -> object:
    return [value] if isinstance(value, list | tuple) and value and not isinstance(value[0], list | tuple) else value


Fraction = Annotated[float, Field(ge=0, le=1)]
Momentum = Annotated[float, Field(gt=0, lt=1)]
MaskValue = Annotated[int | str, BeforeValidator(_as_mask_value)]


class DataSettings(Settings):
    path: Adjustable[AbsolutePath | None] = None
    """A folder of images with masks or annotations, or an annotation file; by default generated shapes."""
    images: Adjustable[AbsolutePath | None] = None
    """The folder of training images, in place of data.path."""
    masks: Adjustable[AbsolutePath | None] = None
    """The folder of masks, or the file or folder of annotations, for data.images."""
    val_images: Adjustable[AbsolutePath | None] = None
    """The folder of validation images."""
    val_masks: Adjustable[AbsolutePath | None] = None
    """The folder of masks, or the file or folder of annotations, for data.val_images."""
    val_names: OneOrMore[str] = ()
    """Where the data has no validation split: patterns of the names to hold out, such as '[patient7_*]'."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.15
    """Fraction of the images to hold out, where there is no validation split and no data.val_names."""
    split_seed: NonNegativeInt = 0
    """Seed of the validation split. It is separate from run.seed, so that runs with different seeds are comparable."""
    labels: Literal["auto", "indices", "colors"] = "auto"
    """Whether a mask's labels are its stored numbers (grey values or palette indices) or its colours."""
    mask_threshold: PositiveInt | None = None
    """Binarise masks with soft or JPEG edges: values from this one up are one class, and the rest the other."""
    ignore_index: Annotated[int | str | None, BeforeValidator(_as_ignore_index)] = "auto"
    """The mask value or '#rrggbb' colour of unlabelled pixels; null if there is none. auto asks when in doubt."""
    class_values: tuple[MaskValue, ...] | None = None
    """Each class's mask value or '#rrggbb' colour; by default all that the masks hold."""
    class_names: tuple[str, ...] | None = None
    """Each class's name, in the order of data.class_values, or else as inspect lists the classes."""
    ignore_stray: Adjustable[bool] = False
    """Treat mask values that belong to no class as unlabelled, in place of refusing them."""
    overlap: Literal["auto", "smaller", "later", "ignore"] = "auto"
    """Which of overlapping annotations wins, or ignore for none. auto: smaller in COCO and YOLO, and else later."""
    uncovered: Literal["background", "ignore"] = "background"
    """Whether the pixels that no annotation covers are the class background, or unlabelled."""
    boxes: Literal["auto", "fill", "ignore", "skip"] = "auto"
    """Annotated boxes are filled, unlabelled (ignore) or left out. auto: ignore in COCO and YOLO, and else fill."""
    ignore_labels: OneOrMore[str] = ()
    """Labels in annotations that mark unlabelled pixels, such as '[void, unsure]'."""
    size: InputSize | None = None
    """Input size, as [height, width] or one side, rounded up to multiples of 32; by default the images', up to 512."""
    fit: Literal["letterbox", "crop"] = "letterbox"
    """How images are fitted to data.size: letterbox scales and pads each whole image; crop takes random windows."""
    scale: PositiveFloat = 1.0
    """With fit=crop: the factor by which images are resized, in training and in prediction."""
    crop_zoom: Annotated[float, Field(ge=1, le=8)] = 1.0
    """With fit=crop: each window is zoomed by a log-uniform factor from 1 / this to this."""
    rare_crops: Fraction = 0.0
    """With fit=crop: the fraction of windows placed on a class, which is drawn with probability ∝ 1 / √frequency."""
    cache_dir: Adjustable[AbsolutePath | None] = None
    """Where the scan and decoded samples are kept; by default plainloop/ in the user's cache folder."""
    cache_gb: Adjustable[NonNegativeFloat] = 20
    """Maximum size in GB of this data's cache of decoded samples. The rest are decoded on each use."""
    reader_version: ReaderVersion = 2
    """Version of the data reader. 1 is the first release's, which its stored runs keep (docs/formats.md)."""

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


class InstrumentDataSettings(DataSettings):
    """For a recipe that builds its network for the data's channels. Plain `DataSettings` always give 8-bit RGB."""

    pixels: Annotated[Literal["raw", "rgb"], Formerly("rgb")] = "raw"
    """How images are read: raw keeps their channels and bit depth, and reads volumes; rgb converts to 8-bit RGB."""
    window: Annotated[tuple[tuple[float, float], ...] | None, BeforeValidator(_as_ranges)] = None
    """Intensity window [low, high], or one for each channel; by default the training pixels' 0.1% to 99.9%."""
    alpha: bool = False
    """Keep a TIFF band that is marked as alpha as a channel. Near infrared is often marked so."""
    pages: Literal["slices", "channels"] = "slices"
    """What the pages of a TIFF are, where it does not mark them as channels."""
    plane: Literal["axial", "coronal", "sagittal"] = "axial"
    """The plane in which volumes are sliced. A TIFF stack's pages count as axial."""
    empty_slices: Fraction = 1.0
    """Of the training slices that hold only the commonest class, the fraction to keep."""
    shown_channels: Adjustable[Annotated[OneOrMore[NonNegativeInt], Field(max_length=3)]] = ()
    """Up to three channels, counted from 0, that previews and overlays show; by default the first three."""

    @model_validator(mode="after")
    def _check_reading(self) -> Self:
        if any(low >= high for low, high in self.window or ()):
            raise ValueError("data.window is [low, high], with low below high, such as [-160, 240]")
        for name in ("window", "alpha", "pages", "plane", "empty_slices", "shown_channels"):
            if self.pixels == "rgb" and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"data.{name} needs data.pixels=raw")
        return self


class AugmentSettings(Settings):
    enabled: bool = True
    """Whether to augment at all; false overrides every other augment setting."""
    shift: Fraction = 0.1
    """Probability of a translation by whole pixels, up to a fifth of each side."""
    flip_horizontal: Fraction = 0.5
    """Probability of a horizontal flip."""
    flip_vertical: Fraction = 0.0
    """Probability of a vertical flip."""
    warp: Fraction = 0.0
    """Probability of a random perspective warp about the centre, within the augment.warp_* limits."""
    warp_degrees: Annotated[float, Field(ge=0, le=180)] = 0.0
    """Maximum rotation of the warp, in degrees."""
    warp_scale: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Maximum change of scale in the warp: the factor is 1 ± up to this."""
    warp_shear_degrees: Annotated[float, Field(ge=0, le=30)] = 0.0
    """Maximum shear of the warp, in degrees."""
    warp_perspective: Annotated[float, Field(ge=0, le=0.4)] = 0.0
    """Maximum perspective of the warp: the change of scale from the centre to the end of the longer side."""
    warp_shift: Fraction = 0.1
    """Maximum translation of the warp, as a fraction of each side."""
    crop: Fraction = 0.1
    """Probability of a random crop with 60 to 100% of each side, which is then letterboxed."""
    blur: Fraction = 0.1
    """Probability of a 5x5 box blur."""
    brightness: Fraction = 0.1
    """Probability of changing the brightness by up to 20%."""
    saturation: Fraction = 0.1
    """Probability of changing the saturation by up to 50%."""
    hsv: tuple[Fraction, Fraction, Fraction] = (0.015, 0.7, 0.4)
    """HSV jitter of every image: hue, saturation and value are multiplied by 1 ± up to these."""
    cutout: Fraction = 0.0
    """Probability of cutout, which paints up to 31 random boxes over the image and leaves the mask unchanged."""
    multi_scale: bool = False
    """Multi-scale training: each step has its own input size, from 0.6 to 1.2 times data.size."""

    @model_validator(mode="after")
    def _refuse_idle_limits(self) -> Self:
        for name, field in type(self).model_fields.items():
            if name.startswith("warp_") and getattr(self, name) != field.default and not self.warp:
                raise ValueError(f"augment.{name} does nothing while augment.warp is 0; give that a chance, such as 1")
        return self


class OptimizerSettings(Settings):
    kind: Literal["sgd", "adam", "adamw"] = "adamw"
    """The optimizer: sgd (with Nesterov momentum), adam or adamw."""
    lr: PositiveFloat = 3e-3
    """Peak learning rate."""
    momentum: Momentum = 0.9
    """SGD's momentum, or Adam's β₁."""
    weight_decay: NonNegativeFloat | None = None
    """Weight decay, except on norm scales and biases; by default 0.05 with adamw, and 0 with sgd and adam."""
    reference_batch_size: PositiveInt | None = None
    """Linear scaling rule: if set, lr and weight_decay are multiplied by batch_size / this."""
    backbone_lr_factor: NonNegativeFloat = 0.3
    """Multiplies the learning rate of a pretrained backbone."""
    schedule: Literal["linear", "cosine", "one_cycle"] = "linear"
    """Learning-rate schedule: linear or cosine, down to 1% of the peak; or one_cycle, which peaks at 30% of the run."""
    warmup_steps: NonNegativeInt = 50
    """Steps of linear warm-up of the learning rates, SGD's momentum and the batch size; at most a third of the run."""
    first_bias_lr: NonNegativeFloat = 0.2
    """SGD only: the biases' learning rate at the start of the warm-up. All other rates start at 0."""
    first_momentum: Momentum = 0.95
    """SGD only: the momentum at the start of the warm-up."""
    first_batch_size: PositiveInt | None = None
    """If set, the batch size starts at this and grows to batch_size over the warm-up, in multiples of this."""


class PredictSettings(Settings):
    overlays: bool = True
    """Whether predict writes a blended picture beside each mask."""
    tta: bool = False
    """Test-time augmentation, in validation too: average over three scales, with the flips that training used."""
    window: InputSize | None = None
    """Size of the sliding window, in validation too; by default data.size with data.fit=crop, and else no window."""
    scale: PositiveFloat | None = None
    """Factor by which each image is resized for the sliding window, in validation too; by default data.scale."""
    overlap: Annotated[float, Field(ge=0, le=0.75)] = 0.25
    """Minimum overlap of neighbouring sliding windows, as a fraction of the window; in validation too."""
