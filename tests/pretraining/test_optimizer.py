import math

import pytest
import timm.optim
import torch
from torch import nn

from recipes import mae
from toolkit import guarded_step
from toolkit.pretraining import OptimizerSettings, Schedule, make_optimizer


def test_rate_check_values():
    def rates(settings, batch_size, steps, steps_per_epoch, epochs):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        schedule = Schedule(OptimizerSettings(**settings), batch_size, steps, steps_per_epoch * batch_size)
        return pytest.approx([schedule.apply(optimizer, steps_per_epoch * epoch) for epoch in epochs])

    assert rates({"lr": 1.5e-4}, 1024, 1000, 5, (0, 10, 20, 110)) == [0, 3e-4, 6e-4, 3e-4]
    assert rates({"lr": 0.1, "reference_batch_size": None, "final_factor": 0.2}, 7, 1000, 5, (20, 110)) == [0.1, 0.06]
    assert rates({"lr": 1, "schedule": "steps", "warmup_fraction": 0}, 256, 700, 7, (0, 14, 15, 60)) == [
        1,
        1,
        0.2,
        1 / 625,
    ]


def test_layer_wise_rates_and_what_is_decayed():
    model = mae.build_model(mae.Config(encoder={"width": 16, "depth": 3}))
    optimizer = make_optimizer(model, model.encoder, OptimizerSettings(lr=1, layer_decay=0.5), 256)
    names = {parameter: name.removeprefix("encoder.network.") for name, parameter in model.named_parameters()}
    found = {
        names[p]: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for p in group["params"]
    }
    expected = {"cls_token": (1 / 16, 0.05), "patch_embed.proj.bias": (1 / 16, 0), "blocks.0.norm1.weight": (1 / 8, 0)}
    expected |= {"blocks.2.mlp.fc1.weight": (0.5, 0.05), "norm.weight": (1, 0), "decoder.mask_token": (1, 0.05)}
    assert {name: found[name] for name in expected} == expected and "pos_embed" not in found


def test_lars_matches_timms_and_skips_a_bad_gradient(accelerator):
    ours, theirs = nn.Linear(5, 4).double(), nn.Linear(5, 4).double()
    theirs.load_state_dict(ours.state_dict())
    optimizer = make_optimizer(
        ours, None, OptimizerSettings(kind="lars", lr=2, weight_decay=1e-9, lars_trust=0.01), 256
    )
    groups = [{"params": [theirs.weight], "weight_decay": 1e-9}, {"params": [theirs.bias]}]
    other = timm.optim.Lars(groups, lr=2, momentum=0.9, trust_coeff=0.01, eps=0)
    for scale in (math.nan, 1, 3, math.inf, 0.1):
        for first, second in zip(ours.parameters(), theirs.parameters(), strict=True):
            first.grad = scale * torch.randn_like(first)
            second.grad = first.grad.clone()
        if guarded_step(optimizer, accelerator):
            other.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_lars_decays_before_it_rescales():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data, model.weight.grad = torch.tensor([[3.0, 4.0]]), torch.tensor([[-1.5, 0.0]])
    make_optimizer(model, None, OptimizerSettings(kind="lars", lr=2, weight_decay=0.5, lars_trust=0.1), 256).step()
    assert model.weight.tolist() == [[3, 3]]
