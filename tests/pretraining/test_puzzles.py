import math
from types import SimpleNamespace

import pytest
import torch

from recipes import mae, puzzle
from recipes.puzzle import Curriculum, CurriculumSettings, shuffle_tiles, tile_sizes
from toolkit import InputError, Noise
from toolkit.pretraining import patchify, share_of, unpatchify
from toolkit.pretraining.models.patches import sincos_positions

EPOCHS = (19, 20, 23, 26, 80, 140, 199)


def curriculum(size=224, **settings):
    return Curriculum(CurriculumSettings(**settings), (size, size), 16, epochs=200, warmup_fraction=0.1, seed=0)


def test_patches_run_by_row_with_the_channel_fastest():
    images = torch.rand(2, 3, 4, 6)
    patches = patchify(images, 2)
    assert patches[1, 4].tolist() == [
        images[1, c, 2 + y, 2 + x].item() for y in (0, 1) for x in (0, 1) for c in range(3)
    ]
    assert unpatchify(patches, 2, rows=2).equal(images)


def test_positions_put_the_column_first():
    expected = [f(place * rate) for place in (3, 1) for f in (math.sin, math.cos) for rate in (1, 0.01)]
    assert sincos_positions((2, 5), 8)[1 * 5 + 3].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("recipe", [mae, puzzle])
def test_the_loss_scores_marked_patches_only(recipe):
    images, predicted = torch.randn(2, 3, 8, 8), torch.zeros(2, 4, 48)
    scored = torch.tensor([[1, 0, 0, 1], [0, 1, 1, 0]]).bool()
    predicted[~scored], images[1] = math.nan, 0.3
    given = SimpleNamespace(standardize=torch.clone, patch_size=4), images, predicted, scored
    assert recipe.compute_loss(*given, False)[1].item() == pytest.approx(0.09)
    assert recipe.compute_loss(*given, True).tolist() == pytest.approx([47 / 48, 0], abs=1e-4)
    assert (share_of(196, 1 - 0.75), share_of(100, 1 - 0.9)) == (49, 10)


def test_the_mean_fill_has_the_colour_of_the_fixed_tiles_alone():
    images, loose = torch.rand(2, 3, 8, 8), torch.tensor([[0, 0, 1, 1], [1, 0, 1, 0]]).bool()
    filled = puzzle.fill_with_mean(SimpleNamespace(standardize=torch.clone, patch_size=4), images, loose)
    means = torch.stack([images[0, :, :4].mean((1, 2)), images[1, :, :, 4:].mean((1, 2))])
    torch.testing.assert_close(unpatchify(filled, 4, rows=2), means[..., None, None].expand(-1, -1, 8, 8))


@pytest.mark.parametrize(("tile", "fixed", "scored"), [(16, 49, 147), (32, 12, 148), (112, 1, 147)])
@pytest.mark.parametrize("group_size", [1, 4])
def test_shuffling_invariants(tile, fixed, scored, group_size):
    images = torch.arange(8 * 224 * 224.0).view(8, 1, 224, 224)
    puzzles, loose = shuffle_tiles(images, Noise(torch.arange(8)), tile, 0.25, group_size, 16)
    assert (loose.sum(1) == scored).all() and len(loose.unique(dim=0)) > 2
    assert patchify(puzzles, 16)[~loose].equal(patchify(images, 16)[~loose])
    before, after = (patchify(each, tile).view(8 // group_size, -1, tile**2) for each in (images, puzzles))
    assert after.take_along_dim(after[..., :1].argsort(1), 1).equal(before)
    assert ((patchify(puzzles, tile) == patchify(images, tile)).all(-1).sum(1) >= fixed).all()
    stayed = (patchify(puzzles, 16)[..., 0] // 224**2 == torch.arange(8)[:, None])[loose].float().mean()
    assert stayed == pytest.approx(1 / group_size, abs=0.2 if tile == 112 else 0.08)
    alone = shuffle_tiles(images[4:], Noise(torch.arange(4, 8)), tile, 0.25, group_size, 16)
    assert alone[0].equal(puzzles[4:]) and alone[1].equal(loose[4:])


def test_a_wide_image_and_a_ratio_of_zero():
    images = torch.rand(2, 3, 8, 32)
    assert shuffle_tiles(images, Noise(torch.arange(2)), 8, 0, 2, 4)[1].all()
    puzzles, loose = shuffle_tiles(images, Noise(torch.arange(2)), 8, 0.5, 2, 4)
    assert patchify(puzzles, 4)[~loose].equal(patchify(images, 4)[~loose]) and loose.sum() == 16


def test_tile_sizes():
    assert tile_sizes((224, 224), 16) == [16, 32, 112] and tile_sizes((96, 96), 8) == [8, 16, 24, 32, 48]
    assert (
        tile_sizes((32, 32), 4) == [4, 8, 16] and tile_sizes((16, 16), 16) == [16] and tile_sizes((8, 32), 4) == [4, 8]
    )
    for thinning, sizes in {
        "all": {16, 32, 48, 64, 96, 128, 192},
        "odd": {16, 48, 96, 192},
        "even": {16, 32, 64, 128},
    }.items():
        assert {curriculum(384, sizes="random", thinning=thinning).at(0, step)[0] for step in range(80)} == sizes
    with pytest.raises(InputError, match="Choose from 16, 32, 112"):
        curriculum(tile=56)


@pytest.mark.parametrize(
    ("settings", "tiles"),
    [
        ({"sizes": "linear"}, [32, 16, 16, 16, 32, 112, 112]),
        ({"sizes": "loop"}, [32, 16, 32, 112, 112, 32, 112]),
        ({"sizes": "loop", "loop_epochs": 6}, [32, 16, 16, 32, 32, 112, 112]),
        ({"sizes": "reverse"}, [32, 112, 112, 112, 32, 16, 16]),
        ({"sizes": "loss_back"}, [32, 112, 112, 112, 32, 16, 16]),
        ({"tile": 112}, [112] * 7),
        ({}, [16] * 7),
    ],
)
def test_sizes_and_ratios_are_independent(settings, tiles):
    for strategy, ratios in {"decay": [0.25, 0.75, 0.7375, 0.725, 0.5, 0.25, 0.2], "fixed": [0.25] * 7}.items():
        found = [curriculum(**settings, ratios=strategy).at(epoch, 0) for epoch in EPOCHS]
        assert [tile for tile, _ in found] == tiles and [ratio for _, ratio in found] == pytest.approx(ratios)


@pytest.mark.parametrize(("strategy", "tile", "factor"), [("loss_back", 112, 1.1), ("loss_hold", 32, 1)])
@pytest.mark.parametrize("threshold", [0.5, None])
def test_the_loss_moves_both_and_the_thresholds_shrink_once_an_epoch(strategy, tile, factor, threshold):
    plan = curriculum(sizes=strategy, ratios=strategy, size_threshold=threshold, ratio_threshold=threshold)
    found = {}
    for epoch, losses in {78: [0.5], 79: [0.9, 0.08], 80: [0.47], 81: [0.46], 82: []}.items():
        found[epoch] = plan.at(epoch, 0)
        for loss in losses:
            assert plan.at(epoch, 1) == found[epoch]
            plan.observe(torch.tensor(loss))
    assert found[80] == (16, pytest.approx(0.9 * 0.5))
    assert found[81] == (tile, pytest.approx(factor * 0.75 * 119 / 180))  # 0.47 is not below 0.5 × 0.933
    assert found[82][0] == 16 and plan.state_dict()["thresholds"]["sizes"] == pytest.approx(0.5 * 0.933**2)
