"""The data and the encoder's source, fitted to each other: the source gives the size, and the data the channels."""

from dataclasses import replace
from typing import TYPE_CHECKING

from toolkit.images.intensity import Intensity
from toolkit.pretraining.data.samples import ImageData, load_data
from toolkit.pretraining.settings import DataSettings, EncoderSettings
from toolkit.training.config.layers import resumed_facts
from toolkit.training.settings import RecipeConfig

if TYPE_CHECKING:  # it loads timm
    from toolkit.pretraining.models.sources import Source


def load_training_data(
    settings: DataSettings, encoder: EncoderSettings, source: "Source", cfg: RecipeConfig, labelled: bool = False
) -> tuple[ImageData, "Source"]:
    """The data, and `source` such that `make_encoder` builds for its images. A resumed run is not scanned again."""
    size, saved = encoder.size or source.spec.size, resumed_facts(cfg, "encoder.name", "encoder", "intensity")
    inherited = source.spec.intensity if source.weights and encoder.keep_window else None
    data = load_data(settings, size, labelled, Intensity.of_run(saved) if saved else inherited, scan=not saved)
    return data, replace(source, fitted=source.spec.for_images(data.intensity))
