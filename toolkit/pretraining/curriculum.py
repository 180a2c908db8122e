"""How hard the puzzle is in each epoch. Smaller tiles and fewer fixed ones are harder."""

import math
from typing import Any

import torch
from torch import Tensor

from toolkit.pretraining.settings import CurriculumSettings
from toolkit.training.errors import InputError
from toolkit.training.randomness import derive_seed

_WARMUP_TILE = 32


def tile_sizes(size: tuple[int, int], patch_size: int) -> list[int]:
    """The sides of whole patches that tile an image into more than one piece, in ascending order."""
    common = math.gcd(*size)
    sides = [side for side in range(patch_size, common + 1, patch_size) if common % side == 0]
    return [side for side in sides if (side, side) != size] or sides


def fixed_tile(settings: CurriculumSettings, size: tuple[int, int], patch_size: int) -> int:
    sizes = tile_sizes(size, patch_size)
    if settings.tile not in (None, *sizes):
        raise InputError(
            f"curriculum.tile={settings.tile} must be a multiple of the patch side and divide the image. "
            f"Choose from {', '.join(map(str, sizes))}."
        )
    return settings.tile or sizes[0]


class Curriculum:
    """Feed it each step's loss. It reads their mean once an epoch, and only if a strategy goes by the loss."""

    def __init__(
        self,
        settings: CurriculumSettings,
        size: tuple[int, int],
        patch_size: int,
        epochs: float,
        warmup: float,
        seed: int,
    ) -> None:
        sizes = tile_sizes(size, patch_size)
        self.fixed_tile = fixed_tile(settings, size, patch_size)
        self._sizes = {"all": sizes, "odd": sizes[::2], "even": sizes[:1] + sizes[1::2]}[settings.thinning]
        self._settings, self._epochs, self._warmup_epochs, self._seed = settings, epochs, warmup * epochs, seed
        self._epoch, self._losses = 0, torch.zeros(2)  # their sum and their count
        self._thresholds = {"sizes": settings.size_threshold, "ratios": settings.ratio_threshold}
        self._moves = {"sizes": 0, "ratios": 0}  # 1 is harder than planned, -1 easier

    def at(self, epoch: int, step: int) -> tuple[int, float]:
        """The tile side and the share of fixed tiles."""
        if epoch != self._epoch:
            self._start_epoch(epoch)
        progress = (epoch - self._warmup_epochs) / (self._epochs - self._warmup_epochs)
        return self._tile(epoch, step, progress), self._ratio(progress)

    def observe(self, loss: Tensor) -> None:
        """Give all processes the same value."""
        self._losses = self._losses.to(loss.device) + torch.stack([loss.detach(), torch.ones_like(loss)])

    def _start_epoch(self, epoch: int) -> None:
        self._epoch, losses, self._losses = epoch, self._losses, torch.zeros_like(self._losses)
        for name, threshold in self._thresholds.items():
            strategy = getattr(self._settings, name)
            if not strategy.startswith("loss_") or epoch < self._warmup_epochs or not losses[1]:
                continue
            loss = float(losses[0] / losses[1])
            if threshold is None:
                self._thresholds[name] = loss
            elif loss < threshold:
                self._thresholds[name], self._moves[name] = threshold * self._settings.threshold_decay, 1
            else:
                self._moves[name] = -1 if strategy == "loss_back" else 0

    def _tile(self, epoch: int, step: int, progress: float) -> int:
        strategy, sizes = self._settings.sizes, self._sizes
        if strategy == "fixed":
            return self.fixed_tile
        if strategy == "random":
            return sizes[derive_seed(self._seed, "tile", step) % len(sizes)]
        if progress < -1e-9:
            return min(sizes, key=lambda side: abs(side - _WARMUP_TILE))
        if strategy == "loop":
            return sizes[int((epoch - self._warmup_epochs) / self._settings.loop_epochs + 1e-9) % len(sizes)]
        index = min(max(int(progress * len(sizes) + 1e-9) + self._moves["sizes"], 0), len(sizes) - 1)
        return sizes[index if strategy == "linear" else -1 - index]

    def _ratio(self, progress: float) -> float:
        base = self._settings.ratio
        if self._settings.ratios == "fixed" or progress < -1e-9:
            return base
        highest = min(3 * base, 0.9)
        lowest = min(max(base / 2, 0.2), highest)
        return min(max((1 - 0.1 * self._moves["ratios"]) * (1 - progress) * highest, lowest), highest)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "losses": self._losses, "thresholds": self._thresholds, "moves": self._moves}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._losses = state["epoch"], state["losses"]
        self._thresholds, self._moves = state["thresholds"], state["moves"]
