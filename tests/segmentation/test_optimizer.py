import math

import pytest
import torch
from torch import nn

from toolkit import InputError, guarded_step
from toolkit.segmentation import OptimizerSettings, Schedule, make_optimizer


def small_model():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4))


def trace(kind="sgd", steps=100, curve="linear", **options):
    """Each step's (rate of weights, rate of biases, momentum), for a peak rate of 0.01."""
    settings = OptimizerSettings(kind=kind, lr=0.01, schedule=curve, **options)
    optimizer, plan = make_optimizer(small_model(), settings, 8), Schedule.plan(settings, 8, steps)
    groups = {group["kind"]: group for group in optimizer.param_groups}
    weights = groups["weights"]
    return [
        (plan.apply(optimizer, step), groups["biases"]["lr"], weights.get("momentum") or weights["betas"][0])
        for step in range(steps)
    ]


def test_groups_and_scaling():
    model = small_model()
    settings = OptimizerSettings(lr=0.04, weight_decay=0.64, reference_batch_size=64, backbone_lr_factor=0.1)
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = make_optimizer(model, settings, 8, pretrained=model[0]).param_groups
    found = {tuple(names[p] for p in group["params"]): (group["lr"], group["weight_decay"]) for group in groups}
    assert found == {
        ("1.bias", "2.bias", "3.bias"): (0.005, 0),
        ("1.weight", "3.weight"): (0.005, 0),
        ("2.weight",): (0.005, 0.08),
        ("0.bias",): (pytest.approx(0.0005), 0),
        ("0.weight",): (pytest.approx(0.0005), 0.08),
    }


def test_one_cycle_matches_torch():
    optimizer = torch.optim.SGD(small_model().parameters(), momentum=0.9)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=100, three_phase=True)
    ours = trace(curve="one_cycle", momentum=0.95, warmup_steps=0)
    for lr, _, momentum in ours:
        assert (lr, momentum) == pytest.approx([optimizer.param_groups[0][name] for name in ("lr", "momentum")])
        optimizer.step()
        cycle.step()
    assert [ours[step][0] for step in (0, 29, 58, 99)] == pytest.approx([4e-4, 0.01, 4e-4, 4e-8])
    assert [momentum for _, _, momentum in trace("adam", curve="one_cycle")[:30:29]] == pytest.approx([0.9, 0.8])


def test_linear_and_cosine():
    linear, cosine = (trace(curve=curve, warmup_steps=0) for curve in ("linear", "cosine"))
    assert [linear[step][0] for step in (0, 33, 99)] == pytest.approx([0.01, 0.0067, 0.0001])
    assert cosine[25][0] == pytest.approx(0.01 * (0.01 + 0.99 * (1 + math.cos(math.pi / 4)) / 2))


@pytest.mark.parametrize("curve", ["linear", "cosine", "one_cycle"])
def test_the_warm_up_lands_on_the_schedule_and_is_capped(curve):
    warmed, plain = (trace(curve=curve, steps=60, warmup_steps=steps) for steps in (1000, 0))
    assert warmed[0] == (0, 0.2, 0.95) and warmed[19] != plain[19]
    assert warmed[10] == pytest.approx([(first + last) / 2 for first, last in zip(warmed[0], plain[10], strict=True)])
    torch.testing.assert_close(warmed[20:], plain[20:])
    assert trace("adamw", curve=curve)[0] == (0, 0, 0.9)
    assert trace(curve=curve, first_bias_lr=0.1, first_momentum=0.5)[0] == (0, 0.1, 0.5)
    for steps in range(1, 9):
        assert all(0 <= lr <= 0.01 for lr, _, _ in trace(curve=curve, steps=steps))


def test_the_batch_grows_and_epochs_are_seen_in_full():
    plan = Schedule.plan(OptimizerSettings(warmup_steps=10, first_batch_size=8), 48, 1, samples=5000)
    sizes = [plan.batch_size_at(step) for step in range(plan.steps)]
    assert sizes[0:14:2] == [8, 16, 24, 32, 40, 48, 48] and sum(sizes[:-1]) < 5000 <= sum(sizes)
    with pytest.raises(InputError, match="not a multiple"):
        Schedule.plan(OptimizerSettings(first_batch_size=5), 48, 10)


def test_sgd_is_nesterovs_even_if_its_first_update_is_skipped(accelerator):
    model, twin = nn.Linear(50, 50), nn.Linear(50, 50)
    twin.load_state_dict(model.state_dict())
    ours = make_optimizer(model, OptimizerSettings(kind="sgd", lr=0.1, weight_decay=0), 8)
    theirs = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9, nesterov=True)
    for value in (math.nan, 1.0, -0.5):
        for parameter in (*model.parameters(), *twin.parameters()):
            parameter.grad = torch.full_like(parameter, value)
        if guarded_step(ours, accelerator):
            theirs.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
