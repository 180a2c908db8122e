"""Classification with timm."""

import csv
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torchvision.datasets import ImageFolder

from peers.common import DEVICE, Options, fit, images, outputs, parse, restored


def build(options: Options, pretrained: bool = False) -> Any:
    sized = {"img_size": options.size} if options.model.startswith("vit") else {}
    classes = len(list((options.data / "train").iterdir()))
    return timm.create_model(options.model, pretrained, num_classes=classes, **sized).to(DEVICE)


def images_for(options: Options, model: Any, split: str) -> ImageFolder:
    return images(options, split, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def train(options: Options) -> float:
    model = build(options, pretrained=True)
    fit(
        options,
        model,
        images_for(options, model, "train"),
        lambda inputs, labels: F.cross_entropy(model(inputs), labels),
    )
    return evaluate(options, model.eval())


def evaluate(options: Options, model: Any = None) -> float:
    model = model or restored(options, build(options))
    test = images_for(options, model, "test")
    return (outputs(options, model, test).argmax(1) == torch.tensor(test.targets)).float().mean().item()


def predict(options: Options) -> None:
    model = restored(options, build(options))
    test = images_for(options, model, "test")
    named = zip(test.samples, outputs(options, model, test).argmax(1), strict=True)
    with (options.folder / "predictions.csv").open("w", newline="") as file:
        csv.writer(file).writerows((path, test.classes[label]) for (path, _), label in named)


def embed(options: Options) -> None:
    model = restored(options, build(options))
    model.reset_classifier(0)
    np.save(options.folder / "features.npy", outputs(options, model, images_for(options, model, "test")))


def export(options: Options) -> None:
    timm.models.save_for_hf(restored(options, build(options)), options.folder / "export", safe_serialization=True)


if __name__ == "__main__":
    print(globals()[(options := parse()).verb](options))
