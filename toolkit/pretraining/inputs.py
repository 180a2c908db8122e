"""The data and the encoder's source, fitted to each other: the source gives the size, and the data the channels."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from toolkit.common.errors import InputError
from toolkit.data.layouts import some
from toolkit.images.intensity import Intensity
from toolkit.pretraining.data.samples import ImageData, load_data
from toolkit.pretraining.models.encoder import EncoderSpec, weight_rms
from toolkit.pretraining.settings import DataSettings, EncoderSettings
from toolkit.training.checkpoints.weights import read_weights
from toolkit.training.config.layers import resumed_facts
from toolkit.training.settings import RecipeConfig

if TYPE_CHECKING:  # it loads timm
    from toolkit.pretraining.models.sources import Source


def load_training_data(
    settings: DataSettings, encoder: EncoderSettings, source: "Source", cfg: RecipeConfig, labelled: bool = False
) -> tuple[ImageData, "Source"]:
    """The data, and `source` such that `make_encoder` builds for its images. A resumed run is not scanned again.

    Weights from a checkpoint or from run.init_from keep what their tensors do not hold: the window, the input size
    and statistics, the pooling, and the order of the classes.
    """
    saved = resumed_facts(cfg, "encoder.name", "encoder", "intensity", "classes")
    initial, about = (
        read_weights(cfg.run.init_from, needs_frozen=False) if cfg.run.init_from and not saved else ({}, {})
    )
    earlier = saved or about.get("facts", {})
    trained = EncoderSpec.from_json(earlier["encoder"]) if "encoder" in earlier else None
    inherited = trained.intensity if trained else source.spec.intensity if source.weights else None
    if not saved and encoder.keep_window is False:
        inherited = None
    if trained and trained.architecture == source.spec.architecture:
        source = replace(source, size=trained.size)
    size = encoder.size or source.size or source.spec.size
    intensity = Intensity.of_run(saved) if saved else inherited
    data = load_data(settings, size, labelled, intensity, not saved, earlier.get("classes", ()), encoder.keep_window)
    if labelled and not saved:
        _check_head(earlier, data.classes, cfg)

    fitted = source.spec.for_images(data.intensity)
    if trained and trained.architecture == fitted.architecture:
        fitted = replace(fitted, norm_eps=trained.norm_eps, pool=trained.pool)
    if trained and trained.channels == fitted.channels and not data.intensity:
        fitted = replace(fitted, mean=trained.mean, std=trained.std)
    rms = (
        trained.weight_rms
        if saved and trained
        else weight_rms(initial, "encoder.network.") or weight_rms(source.weights)
    )
    return data, replace(source, fitted=replace(fitted, weight_rms=rms), initialised=cfg.run.init_from is not None)


def _check_head(earlier: dict[str, Any], classes: tuple[str, ...], cfg: RecipeConfig) -> None:
    skipped = any(fnmatchcase("head.weight", pattern) for pattern in cfg.run.init_skip)
    if "classifier" in earlier and tuple(earlier["classes"]) != classes and not skipped:
        raise InputError(
            f"The head in {cfg.run.init_from} tells {some(earlier['classes'])}, but the data's classes are "
            f"{some(classes)}. For a new head, set run.init_skip='[head.*]'. To keep it, rename the classes."
        )
