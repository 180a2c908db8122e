"""Online evaluation of an encoder during pre-training."""

from collections.abc import Callable
from typing import Any

from accelerate import Accelerator
from torch import Tensor

from toolkit.pretraining.data.files import NO_LABEL
from toolkit.pretraining.data.samples import ImageData
from toolkit.pretraining.features import Features, collapse_indicators, extract, knn_accuracy
from toolkit.pretraining.models.encoder import Encoder
from toolkit.pretraining.settings import MonitorSettings
from toolkit.training.run.run import Run

_MAX_PIXEL_KNN_SIDE = 32
_COLLAPSED_SPREAD, _COLLAPSED_RANK = 0.02, 1.5


class Monitor:
    """kNN on the held-out split where there are labels, and collapse indicators. Use it on all processes.

    List it in the run's `state`, because its baselines are measured once, before the first update.
    """

    def __init__(self, encoder: Encoder, data: ImageData, settings: MonitorSettings, accelerator: Accelerator) -> None:
        self._encoder, self._data, self._settings, self._accelerator = encoder, data, settings, accelerator
        self._baselines: dict[str, float] = {}

    def measure_baselines(self) -> dict[str, float]:
        """The kNN accuracy of raw pixels, and of the encoder as it is now, unless a checkpoint has brought them."""
        size, count = self._encoder.spec.size, self._encoder.spec.channels
        shrink = min(_MAX_PIXEL_KNN_SIDE / max(size), 1)
        small = max(round(size[0] * shrink), 1), max(round(size[1] * shrink), 1)
        if self._data.classes and self._data.held_out and not self._baselines:
            bank, queries = self._extract_both(lambda images: images.flatten(1), small)
            channels = bank.values.unflatten(1, (count, -1))
            mean, deviation = channels.mean((0, 2), keepdim=True), channels.std((0, 2), keepdim=True) + 1e-6
            pixels = (
                f._replace(values=((f.values.unflatten(1, (count, -1)) - mean) / deviation).flatten(1))
                for f in (bank, queries)
            )
            found = {
                "knn_pixels": self._knn(*pixels),
                "knn_untrained": self._knn(*self._extract_both(self._encoder, size)),
            }
            self._baselines = {name: scores["knn"] for name, scores in found.items() if scores}
        return self._baselines

    def measure(self) -> dict[str, float]:
        size, data = self._encoder.spec.size, self._data
        if data.classes and data.held_out:
            bank, queries = self._extract_both(self._encoder, size)
            results = self._knn(bank, queries) | self._baselines
        else:
            results = {}
            queries = extract(
                self._encoder, data.held_out or data.train, size, self._accelerator, self._settings.images
            )
        return results | (collapse_indicators(queries.values) if len(queries.values) > 2 else {})

    def report(self, run: Run, **other_results: float) -> None:
        """Measure, report, and warn of a collapse."""
        results = other_results | self.measure()
        run.report(**results)
        if warning := self.warning(results):
            run.say(warning)

    @staticmethod
    def warning(results: dict[str, float]) -> str | None:
        if results.get("spread", 1) >= _COLLAPSED_SPREAD and results.get("effective_rank", 2) >= _COLLAPSED_RANK:
            return None
        return (
            f"warning: all images get nearly the same features (spread {results['spread']:.3f}, effective rank "
            f"{results['effective_rank']:.1f}). If that lasts, the encoder has collapsed: lower optimizer.lr or "
            "optimizer.weight_decay, or for BYOL raise target_momentum."
        )

    def _extract_both(self, function: Callable[[Tensor], Tensor], size: tuple[int, int]) -> tuple[Features, Features]:
        assert self._data.held_out
        splits = self._data.train, self._data.held_out
        bank, queries = (extract(function, images, size, self._accelerator, self._settings.images) for images in splits)
        return bank, queries

    def _knn(self, *splits: Features) -> dict[str, float]:
        bank, queries = (Features(*(column[split.labels != NO_LABEL] for column in split)) for split in splits)
        if not (len(bank.labels) and len(queries.labels)):
            return {}
        top1, top5 = knn_accuracy(bank, queries, self._settings.neighbours, self._settings.temperature)
        return {"knn": top1} | ({"knn_top5": top5} if len(self._data.classes) > 5 else {})

    def state_dict(self) -> dict[str, Any]:
        return self._baselines

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._baselines = state
