"""BYOL with timm and torchvision."""

import copy
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision import transforms

from peers.common import DEVICE, Options, fit, images, outputs, parse, restored


class TwoViews(Dataset):
    def __init__(self, options: Options) -> None:
        def view(blur: float, solarize: float) -> tuple[object, ...]:
            return (
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                transforms.RandomGrayscale(0.2),
                transforms.RandomApply([transforms.GaussianBlur(options.size // 20 * 2 + 1)], blur),
                transforms.RandomSolarize(128, solarize),
            )

        self.first, self.second = (images(options, "train", more=view(*chances)) for chances in ((1, 0), (0.1, 0.2)))

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.first.loader(self.first.samples[index][0])
        return self.first.transform(image), self.second.transform(image)


def build(options: Options) -> nn.Sequential:
    def head(inputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 128, bias=False))

    encoder: Any = timm.create_model(options.model, num_classes=0)
    return nn.Sequential(encoder, head(encoder.num_features), head(128)).to(DEVICE)


def train(options: Options) -> None:
    online = build(options)
    target = copy.deepcopy(online[:2]).requires_grad_(False)

    def loss(first: Tensor, second: Tensor) -> Tensor:
        with torch.no_grad():
            for slow, fast in zip(target.parameters(), online.parameters(), strict=False):
                slow.lerp_(fast, 0.01)
        one, other = (F.cosine_similarity(online(a), target(b)) for a, b in ((first, second), (second, first)))
        return -(one + other).mean()

    fit(options, online, TwoViews(options), loss)


def embed(options: Options) -> None:
    encoder = restored(options, build(options))[0]
    np.save(options.folder / "features.npy", outputs(options, encoder, images(options, "test")))


def export(options: Options) -> None:
    timm.models.save_for_hf(restored(options, build(options))[0], options.folder / "export", safe_serialization=True)


if __name__ == "__main__":
    print(globals()[(options := parse()).verb](options))
