import random
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import stats

from tests.helpers import assert_identical
from toolkit import InputError, Noise, RecipeConfig, StepLoader


class Pair(NamedTuple):
    name: str
    values: torch.Tensor


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        draws = torch.tensor([torch.rand(()), np.random.rand(), random.random()])
        return {"index": index, "draws": draws, "pair": Pair(f"image {index}", draws)}


def loader(dataset, rank=0, processes=1, **settings):
    place = Mock(process_index=rank, num_processes=processes, device=torch.device("cpu"))
    return StepLoader(dataset, place, RecipeConfig(**settings))


@pytest.mark.parametrize(("samples", "batch_size"), [(12, 4), (10, 4), (3, 8), (1, 2)])
def test_each_epoch_holds_each_sample_once(samples, batch_size):
    source = loader(torch.arange(samples), batch_size=batch_size)
    epochs = torch.cat([source.batch(step).data for step in range(samples)]).view(-1, samples)
    assert (epochs.sort().values == torch.arange(samples)).all()
    assert samples == 1 or len(epochs.unique(dim=0)) > 1


def test_a_step_is_the_same_after_a_jump_with_workers_and_on_three_processes():
    whole = loader(Augmented(), batch_size=6)
    expected = [whole.batch(step) for step in range(5)][-1]
    parts = [loader(Augmented(), rank, 3, batch_size=6, run={"workers": rank}).batch(4) for rank in range(3)]
    for key in ("index", "draws"):
        assert_identical(torch.cat([part.data[key] for part in parts]), expected.data[key])
    assert_identical(torch.cat([part.noise.randn("x", 4) for part in parts]), expected.noise.randn("x", 4))


def test_augmentation_differs_by_sample_step_and_seed():
    sources = [loader(Augmented(), batch_size=10, run={"seed": seed}) for seed in (0, 1)]
    draws = torch.cat([source.batch(step).data["draws"] for source in sources for step in (0, 1)])
    assert len(draws.unique()) == draws.numel()


def test_loading_leaves_the_global_generators_alone():
    def next_draws(load):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        if load:
            loader(Augmented(), batch_size=2).batch(0)
        return torch.rand(()).item(), np.random.rand(), random.random()

    assert next_draws(load=True) == next_draws(load=False)


def test_microbatches_tile_the_batch():
    source = loader(Augmented(), batch_size=7, microbatch_size=3)
    batch = source.batch(0)
    parts = list(source.microbatches(batch))
    assert [part.share * 7 for part in parts] == pytest.approx([2, 2, 3])
    assert [name for part in parts for name in part.data["pair"].name] == list(batch.data["pair"].name)
    assert_identical(torch.cat([part.data["pair"].values for part in parts]), batch.data["draws"])
    assert_identical(torch.cat([part.noise.keys for part in parts]), batch.noise.keys)


def test_refusals():
    with pytest.raises(InputError, match="Use 6 or 9"):
        loader(Augmented(), processes=3, batch_size=8)
    with pytest.raises(InputError, match="empty"):
        loader(torch.arange(0))
    with pytest.raises(InputError, match=r"run\.workers=0"):
        loader(torch.arange(4), run={"workers": 1})


def test_noise_has_the_named_distributions_and_no_correlation():
    noise = Noise(torch.arange(200))  # neighbouring keys are the hardest case
    uniform, normal = noise.rand("a", 500), noise.randn("b", 500)
    assert 0 < uniform.min() < uniform.max() < 1
    assert stats.kstest(uniform.flatten(), "uniform").pvalue > 0.01
    assert stats.kstest(normal.flatten(), "norm").pvalue > 0.01
    for a, b in ((uniform, normal), (uniform[1:], uniform[:-1]), (uniform[:, 1:], uniform[:, :-1])):
        assert abs(np.corrcoef(a.flatten(), b.flatten())[0, 1]) < 0.015


def weighted(weights, batch_size, rank=0, processes=1):
    place = Mock(process_index=rank, num_processes=processes, device=torch.device("cpu"))
    return StepLoader(torch.arange(len(weights)), place, RecipeConfig(batch_size=batch_size), weights=weights)


def test_weights_set_how_often_a_sample_comes_in_each_epoch_and_on_average():
    weights = np.array([0, 0.1, 0.4, 1, 1, 2.3, 3.2, 0]) * 1e-30
    source = weighted(weights, batch_size=8)
    counts = np.stack([source.batch(step).data.bincount(minlength=8) for step in range(2000)])
    due = 8 * weights / weights.sum()
    assert (np.abs(counts - due) < 1).all()
    np.testing.assert_allclose(counts.mean(0), due, atol=0.04)


def test_a_weighted_step_is_the_same_after_a_jump_and_on_two_processes():
    weights = torch.rand(11)
    whole = weighted(weights, 6)
    expected = [whole.batch(step).data for step in range(9)][-1]
    assert_identical(torch.cat([weighted(weights.tolist(), 6, rank, 2).batch(8).data for rank in (0, 1)]), expected)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], r"class_weights\[labels\]"),
        ([1, -1, 1], r"weights\[1\] is -1"),
        ([1, 1, np.inf], r"weights\[2\] is inf"),
        ([0, 0, 0], "All weights are 0"),
        ({"cat": 1}, "is a dict"),
    ],
)
def test_unusable_weights_are_refused(weights, message):
    with pytest.raises(InputError, match=message):
        StepLoader(torch.arange(3), Mock(process_index=0, num_processes=1), RecipeConfig(), weights=weights)
