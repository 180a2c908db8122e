"""Metrics of reconstruction and motion. Clips are (B, L, 3, H, W) from -1 to 1. None of this is FVD."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MAP_SIDE, _CLASSIFIER_STEPS, _CLASSIFIER_BATCH_SIZE = 32, 300, 32


def psnr(squared_error: Tensor) -> float:
    """10 log₁₀(4 / MSE), from a pooled mean squared error of values from -1 to 1."""
    return float(10 * (4 / squared_error.clamp(min=1e-10)).log10())


def change(clips: Tensor) -> Tensor:
    """(B,) the mean absolute difference between consecutive frames, from 0 to 255. Flicker raises it too."""
    return 127.5 * clips.diff(dim=1).abs().flatten(1).mean(1)


def motion(clips: Tensor) -> Tensor:
    return (clips - clips.mean(1, keepdim=True)).flatten(1)


def compare(clips: Tensor, real: Tensor) -> dict[str, Tensor]:
    """(B,) each. `motion` is the cosine similarity of the two clips after subtracting each one's temporal mean."""
    correlation = F.cosine_similarity(motion(clips.double()), motion(real.double())).float()
    return {"error": (clips - real).square().flatten(1).mean(1), "motion": correlation, "change": change(clips)}


def trivial_clips(real: Tensor, key_frames: Tensor) -> dict[str, Tensor]:
    """Baselines that need no model, made from the real clip's own frames."""
    frames = torch.arange(real.shape[1], device=real.device)
    after = torch.searchsorted(key_frames, frames).clamp(1, len(key_frames) - 1)
    earlier, later = key_frames[after - 1], key_frames[after]
    progress = ((frames - earlier) / (later - earlier)).clamp(max=1)
    return {
        "mean_frame": real.mean(1, keepdim=True).expand_as(real),
        "first_frame": real[:, :1].expand_as(real),
        "nearest_key": real[:, torch.where(progress <= 0.5, earlier, later)],
        "cross_fade": torch.lerp(real[:, earlier], real[:, later], progress[:, None, None, None]),
    }


def motion_maps(clips: Tensor) -> Tensor:
    """(B, 1, 32, 32): each pixel's standard deviation over time, scaled to unit RMS to remove colour and contrast."""
    maps = F.interpolate(clips.std(1).mean(1, keepdim=True), _MAP_SIDE, mode="bilinear", antialias=True)
    return maps / maps.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-6)


def train_motion_classifier(maps: Tensor, labels: Sequence[int], classes: int) -> nn.Module:
    """A small classifier of `motion_maps`, on the CPU. It does not depend on the global RNG's state."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        widths = (1, 16, 32, 32)
        layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Conv2d(a, b, 3, 2, 1), nn.ReLU())]
        classifier = nn.Sequential(*layers, nn.Flatten(), nn.Linear(widths[-1] * (_MAP_SIDE // 8) ** 2, classes))
        optimizer, truth = torch.optim.AdamW(classifier.parameters(), 2e-3), torch.tensor(labels)
        for chosen in torch.randint(len(maps), (_CLASSIFIER_STEPS, _CLASSIFIER_BATCH_SIZE)):
            optimizer.zero_grad()
            F.cross_entropy(classifier(maps[chosen]), truth[chosen]).backward()
            optimizer.step()
    return classifier.requires_grad_(False)
