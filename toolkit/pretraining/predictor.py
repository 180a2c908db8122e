"""What a loaded run embeds and classifies with in Python."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from toolkit.images.given import for_each_image
from toolkit.images.intensity import Intensity
from toolkit.images.views import centre_view
from toolkit.pretraining.features import evaluating
from toolkit.pretraining.models.encoder import Encoder


class Prediction(NamedTuple):
    name: str
    """Of the likeliest class."""
    probability: float
    probabilities: np.ndarray
    """Of all classes, in the run's order."""


class Embedder:
    def __init__(self, encoder: Encoder, facts: Mapping[str, Any]) -> None:
        self.encoder, self.intensity = encoder, Intensity.of_run(facts)
        self.stored_size: tuple[int, int] = facts["stored size"][0], facts["stored size"][1]
        self.classes = tuple(facts["classes"])

    def embed(self, images: Any) -> np.ndarray:
        """(width,) float32 features of one image, or (N, width) of several."""
        features = for_each_image(lambda pixels: self._apply(self.encoder, pixels).numpy(), images, self.intensity)
        return np.array(features).reshape(-1, self.encoder.width) if isinstance(features, list) else features

    def _apply(self, model: nn.Module, pixels: np.ndarray) -> Tensor:
        device = self.encoder.mean.device
        batch = self._stored(pixels)[None].to(device)
        aspects = torch.tensor([pixels.shape[1] / pixels.shape[0]], device=device)
        with evaluating(model):
            return model(centre_view(batch, aspects, self.encoder.spec.size))[0].float().cpu()

    def _stored(self, pixels: np.ndarray) -> Tensor:
        """(C, h, w), as the run keeps an image that it has read."""
        if self.intensity is None:
            stored = Image.fromarray(pixels).resize(self.stored_size[::-1], Image.Resampling.BICUBIC)
            return torch.from_numpy(np.array(stored)).permute(2, 0, 1)
        unit = torch.from_numpy(self.intensity.to_unit(pixels)).permute(2, 0, 1)
        return 255 * F.interpolate(unit[None], self.stored_size, mode="bicubic", antialias=True)[0].clamp(0, 1)


class Predictor(Embedder):
    """`model` is the whole classifier, of which `encoder` is a part."""

    def __init__(self, model: nn.Module, encoder: Encoder, facts: Mapping[str, Any]) -> None:
        super().__init__(encoder, facts)
        self.model = model

    def predict(self, images: Any) -> Prediction | list[Prediction]:
        return for_each_image(self.classify, images, self.intensity)

    def classify(self, pixels: np.ndarray) -> Prediction:
        probabilities = self._apply(self.model, pixels).softmax(0).numpy()
        return Prediction(self.classes[probabilities.argmax()], float(probabilities.max()), probabilities)
