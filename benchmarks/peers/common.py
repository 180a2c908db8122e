"""What the plain loops share: their command line, their loop and their folders of images.

Libraries are imported where they are used, so that no verb is timed with one that it does not need.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Options = argparse.Namespace


def parse(words: list[str] | None = None) -> Options:
    parser = argparse.ArgumentParser()
    parser.add_argument("verb")
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    defaults = {"model": "", "size": 224, "steps": 300, "batch_size": 64, "lr": 1e-3, "seed": 0, "workers": 0}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args(words)
    torch.manual_seed(options.seed)
    return options


def loader(options: Options, data: Dataset, training: bool = False) -> DataLoader:
    workers = {"num_workers": options.workers, "persistent_workers": options.workers > 0}
    return DataLoader(data, options.batch_size, shuffle=training, drop_last=training, **workers)


def batches(options: Options, data: Dataset) -> Iterator[Any]:
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader(options, data, True))), options.steps)


def fit(options: Options, model: nn.Module, data: Dataset, loss: Callable[..., Tensor]) -> None:
    """AdamW with a warm-up and a cosine. `loss` takes the tensors of a batch."""
    from timm.optim import create_optimizer_v2
    from timm.scheduler import CosineLRScheduler

    optimizer = create_optimizer_v2(model.train(), "adamw", options.lr, weight_decay=0.05)
    schedule = CosineLRScheduler(optimizer, options.steps, warmup_t=options.steps // 10, t_in_epochs=False)
    for step, batch in enumerate(batches(options, data)):
        schedule.step_update(step)
        optimizer.zero_grad()
        loss(*(tensor.to(DEVICE) for tensor in batch)).backward()
        optimizer.step()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), options.folder / "model.pt")


def restored(options: Options, model: nn.Module) -> Any:
    model.load_state_dict(torch.load(options.folder / "model.pt"))
    return model.eval().requires_grad_(False)


def images(options: Options, split: str, mean: Any = 0.5, std: Any = 0.25, more: tuple[Any, ...] = ()) -> Any:
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    bicubic = transforms.InterpolationMode.BICUBIC
    fitting = [transforms.Resize(options.size, bicubic), transforms.CenterCrop(options.size)]
    if split == "train":
        crop = transforms.RandomResizedCrop(options.size, (0.6, 1), interpolation=bicubic)
        fitting = [crop, transforms.RandomHorizontalFlip(), *more]
    standardizing = [transforms.ToTensor(), transforms.Normalize(mean, std)]
    return ImageFolder(options.data / split, transforms.Compose(fitting + standardizing))


@torch.no_grad()
def outputs(options: Options, function: Callable[[Tensor], Tensor], data: Dataset) -> Tensor:
    return torch.cat([function(inputs.to(DEVICE)).cpu() for inputs, _ in loader(options, data)])
