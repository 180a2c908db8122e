"""Loops that the template does not show. Each must resume exactly, and not depend on its microbatches."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import assert_identical, summary
from toolkit import EMA, RecipeConfig, Run, StepLoader, guarded_step, make_accelerator, masked_mean

DATA = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))


def adam(network):
    return torch.optim.Adam(network.parameters(), 0.01, fused=True)


def two_optimizers(cfg):
    accelerator = make_accelerator(cfg.run)
    network, judge = nn.Linear(2, 4), nn.Linear(4, 1)
    generator, critic, generator_optimizer, critic_optimizer = accelerator.prepare(
        network, judge, adam(network), adam(judge)
    )
    loader = StepLoader(DATA, accelerator, cfg)
    with Run(cfg, accelerator, network) as run:
        for step in run.steps():
            batch = loader.batch(step)
            critic_optimizer.zero_grad()
            for part in loader.microbatches(batch, critic):
                fake = network(part.noise.randn("code", 2)).detach()
                accelerator.backward((F.softplus(critic(fake)) + F.softplus(-critic(part.data))).mean() * part.share)
            guarded_step(critic_optimizer, accelerator)
            generator_optimizer.zero_grad()
            for part in loader.microbatches(batch, generator, critic):
                accelerator.backward(F.softplus(-critic(generator(part.noise.randn("code", 2)))).mean() * part.share)
            guarded_step(generator_optimizer, accelerator)
    return network


def target_network(cfg):
    accelerator = make_accelerator(cfg.run)
    network = nn.Linear(4, 4)
    target = EMA(network)
    model, optimizer = accelerator.prepare(network, adam(network))
    loader = StepLoader(DATA, accelerator, cfg)
    with Run(cfg, accelerator, network, state={"target": target}) as run:
        for step in run.steps():
            optimizer.zero_grad()
            for part in loader.microbatches(loader.batch(step), model):
                first, second = (part.data + part.noise.randn(view, 4) for view in ("first", "second"))
                accelerator.backward(F.mse_loss(model(first), target.model(second)) * part.share)
            target.update(guarded_step(optimizer, accelerator), decay=0.5 + 0.5 * step / cfg.steps)
    return network


def epochs_with_masks(cfg, batch_size_at=None):
    accelerator = make_accelerator(cfg.run)
    network = nn.Linear(4, 4)
    model, optimizer = accelerator.prepare(network, adam(network))
    loader = StepLoader(DATA, accelerator, cfg, batch_size_at)
    with Run(cfg, accelerator, network, steps=math.ceil(3 * len(DATA) / cfg.batch_size)) as run:
        for step in run.steps():
            batch = loader.batch(step)
            coverage = accelerator.reduce((batch.data > 0).float().mean(), "mean")
            optimizer.zero_grad()
            for part in loader.microbatches(batch, model):
                accelerator.backward(masked_mean(model(part.data).square(), part.data > 0, coverage) * part.share)
            guarded_step(optimizer, accelerator)
    return network


def ramping_accumulation(cfg):
    return epochs_with_masks(cfg, lambda step: min(step + 1, cfg.batch_size))


@pytest.mark.parametrize(
    ("loop", "steps"), [(two_optimizers, 10), (target_network, 10), (epochs_with_masks, 8), (ramping_accumulation, 8)]
)
def test_loop(loop, steps):
    def train(folder, microbatch_size=None, **run):
        run |= {"dir": folder, "trackers": []}
        return loop(RecipeConfig(steps=10, batch_size=8, microbatch_size=microbatch_size, run=run)).state_dict()

    straight = train("straight")
    assert summary("straight")["step"] == steps
    assert not torch.equal(train("resumed", stop_at_step=4)["weight"], straight["weight"])
    assert_identical(train("resumed"), straight)
    torch.testing.assert_close(train("split", microbatch_size=3), straight)
