"""What a loaded run segments with in Python."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from toolkit.images.given import for_each_image
from toolkit.images.intensity import Intensity
from toolkit.segmentation.data.labels.classes import Classes
from toolkit.segmentation.inference import Segmenter


class Predictor:
    def __init__(self, segmenter: Segmenter, facts: Mapping[str, Any]) -> None:
        self._segmenter, self._intensity = segmenter, Intensity.of_run(facts)
        self.classes = Classes.from_json(facts["classes"]).names

    def predict(self, images: Any) -> np.ndarray | list[np.ndarray]:
        """(H, W) indices into `classes`."""
        return for_each_image(self._segmenter, images, self._intensity)
