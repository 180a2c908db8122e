"""The smallest complete recipe: a classifier for three noisy spirals. Copy it to start your own."""

import math

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from toolkit import (
    EMA,
    Adjustable,
    Batch,
    RecipeConfig,
    Run,
    StepLoader,
    guarded_step,
    main,
    make_accelerator,
    scale_lr,
    warmup_cosine,
)


class Config(RecipeConfig):
    width: PositiveInt = 64
    """Units per hidden layer."""
    lr: PositiveFloat = 1e-2
    """Peak learning rate."""
    warmup_steps: NonNegativeInt = 50
    """Steps of learning-rate warm-up."""
    jitter: NonNegativeFloat = 0.02
    """Standard deviation of the noise that augments the training points."""
    eval_every: Adjustable[PositiveInt | None] = 250
    """Steps between evaluations. The last step has one in any case."""


def make_spirals(count: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    radii = 0.1 + 0.9 * torch.rand(count, generator=generator)
    angles = 2 * math.pi * (radii + labels / 3) + 0.25 * torch.randn(count, generator=generator)
    return TensorDataset(radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1), labels)


def build_model(cfg: Config) -> nn.Module:
    width = cfg.width
    return nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 3))


def compute_loss(model: nn.Module, batch: Batch, cfg: Config) -> Tensor:
    points, labels = batch.data  # (B, 2), (B,)
    return F.cross_entropy(model(points + cfg.jitter * batch.noise.randn("jitter", 2)), labels)


@torch.no_grad()
def evaluate(model: nn.Module, device: torch.device) -> dict[str, Tensor]:
    points, labels = (tensor.to(device) for tensor in make_spirals(1500, seed=1).tensors)
    logits = model(points)
    return {"val_loss": F.cross_entropy(logits, labels), "val_accuracy": (logits.argmax(1) == labels).float().mean()}


def train(cfg: Config) -> nn.Module:
    """Train the classifier and return the EMA of its weights."""
    accelerator = make_accelerator(cfg.run)
    network = build_model(cfg).to(accelerator.device)
    ema = EMA(network, decay=0.98)
    model, optimizer = accelerator.prepare(network, torch.optim.AdamW(network.parameters(), cfg.lr, fused=True))
    dataset = make_spirals(6000, seed=0)
    loader = StepLoader(dataset, accelerator, cfg)

    with Run(cfg, accelerator, network, state={"ema": ema}, export=ema.model, minimize="val_loss") as run:
        run.say(f"{len(dataset):,} training points")
        for step in run.steps():
            scale_lr(optimizer, warmup_cosine(step, cfg.steps, cfg.warmup_steps))
            run.log(lr=optimizer.param_groups[0]["lr"])
            optimizer.zero_grad()
            for batch in loader.microbatches(loader.batch(step), model):
                loss = compute_loss(model, batch, cfg)
                accelerator.backward(loss * batch.share)
                run.log(loss=loss)
            applied = guarded_step(optimizer, accelerator)
            ema.update(applied)
            if run.every(cfg.eval_every):
                run.report(**evaluate(ema.model, accelerator.device))
    return ema.model


if __name__ == "__main__":
    main(train)
