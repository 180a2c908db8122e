import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

from toolkit import InputError
from toolkit.segmentation import (
    Scores,
    Target,
    binary_cross_entropy,
    class_weights,
    cross_entropy,
    pixel_totals,
    soft_dice,
)
from toolkit.segmentation.losses import IGNORE
from toolkit.segmentation.metrics import confusion_matrix


def losses(logits, labels, weights=None, totals=None):
    weights = torch.ones(logits.shape[1]) if weights is None else weights
    target = Target.from_labels(labels, logits.shape[1])
    mean_weight, coverage = pixel_totals(labels, weights) if totals is None else totals
    entropy = cross_entropy(logits, target, weights, mean_weight)
    return entropy, soft_dice(logits, target), binary_cross_entropy(logits, target, coverage)


def test_loss_check_values():
    """These figures leave class 0 out of Dice and BCE, which the recipe does not."""
    logits = torch.tensor([[0.0, 0, 0], [0, 2, 0], [0, 0, 2], [0, 2, 0]]).T.reshape(1, 3, 1, 4)
    entropy, dice, bce = losses(logits, torch.tensor([[[0, 1, 2, 2]]]))
    without_zero = losses(logits, torch.tensor([[[IGNORE, 1, 2, 2]]]))[0]
    dice, bce = dice[1:].mean(), bce[1:].mean()
    found = torch.stack([entropy, dice, entropy - dice, without_zero, bce, without_zero + bce])
    assert found.tolist() == pytest.approx([0.9543, 0.6422, 0.3121, 0.9062, 0.7308, 1.6370], abs=6e-5)


def test_ignored_pixels_are_as_if_absent_and_weights_match_torch():
    logits, labels, weights = torch.randn(2, 4, 6, 6), torch.randint(4, (2, 6, 6)), torch.rand(4)
    labels[:, 3:] = IGNORE
    whole = losses(logits, labels.short(), weights)
    torch.testing.assert_close(whole, losses(logits[:, :, :3], labels[:, :3], weights))
    torch.testing.assert_close(whole[0], F.cross_entropy(logits, labels, weights, ignore_index=IGNORE))


def test_microbatches_with_uneven_labels_add_up_to_the_batch():
    logits, labels, weights = torch.randn(2, 4, 6, 6), torch.randint(4, (2, 6, 6)), torch.rand(4)
    labels[0, 1:] = IGNORE
    whole, totals = losses(logits, labels, weights), pixel_totals(labels, weights)
    first, second = (losses(logits[[index]], labels[[index]], weights, totals) for index in range(2))
    for term in (0, 2):
        torch.testing.assert_close((first[term] + second[term]) / 2, whole[term])


def test_a_batch_that_is_all_ignored_has_zero_loss_and_a_gradient():
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    entropy, dice, bce = losses(logits, torch.full((2, 4, 4), IGNORE))
    total = entropy + 1 - dice.mean() + bce.mean()
    total.backward()
    assert total == 0 and (logits.grad == 0).all()


def test_half_precision_logits_on_a_large_area():
    logits, labels = torch.randn(1, 2, 400, 400).half(), torch.zeros(1, 400, 400, dtype=torch.int16)
    torch.testing.assert_close(losses(logits, labels), losses(logits.float(), labels))


def test_class_weights():
    shares = torch.tensor([0.8, 0.16, 0.04, 0], dtype=torch.float64)
    assert class_weights("median", shares).tolist() == pytest.approx([0.2, 1, 4, 1])
    assert class_weights("sqrt", shares).tolist() == pytest.approx([0.2**0.5, 1, 2, 1])
    assert class_weights("equal", shares).tolist() == [1] * 4
    assert class_weights((1, 2, 3, 0), shares).tolist() == [1, 2, 3, 0]
    with pytest.raises(InputError, match="2 values, but the data has 4 classes"):
        class_weights((1, 2), shares)


def test_metric_check_values():
    confusion = confusion_matrix(np.array([[0, 0, 0, 0, 1, 1, 1, 1]]), np.array([[0, 0, 0, 1, 1, 1, 2, 2]]), 4)
    scores = Scores(confusion[:3, :3], ("a", "b", "c"), 1)
    expected = {"dice": 0.4762, "iou": 0.3833, "fpr": 0.1667, "fnr": 0.375, "voe": 0.6167, "rvd": -0.25}
    assert {name: scores.means[f"mean_{name}"] for name in expected} == pytest.approx(expected, abs=6e-5)
    assert scores.means["pixel_accuracy"] == 0.625
    with_absent = Scores(confusion, ("a", "b", "c", "d"), 1)
    assert with_absent.means["mean_iou"] == scores.means["mean_iou"]
    assert with_absent.to_json()["classes"]["d"]["iou"] is None and " -" in with_absent.table()


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn(seed):
    generator = np.random.default_rng(seed)
    truth = generator.integers(IGNORE, 5, (1500, 7)).astype(np.int16)
    predicted = np.where(generator.random(truth.shape) < 0.6, truth.clip(0), generator.integers(0, 3, truth.shape))
    scores = Scores(confusion_matrix(truth, predicted, 5), tuple("abcde"), 1)
    pair = truth[truth != IGNORE], predicted[truth != IGNORE]
    (negatives, false), (missed, hits) = metrics.multilabel_confusion_matrix(*pair).transpose(1, 2, 0)
    iou, recall = metrics.jaccard_score(*pair, average=None), metrics.recall_score(*pair, average=None)
    expected = {"iou": iou, "voe": 1 - iou, "accuracy": recall, "fnr": 1 - recall}
    expected |= {"dice": metrics.f1_score(*pair, average=None), "fpr": false / (false + negatives)}
    expected["rvd"] = (false - missed) / (hits + missed)
    np.testing.assert_array_equal(scores.confusion, metrics.confusion_matrix(*pair))
    for name, values in scores.per_class.items():
        np.testing.assert_allclose(values, expected[name])
        assert scores.means[f"mean_{name}"] == pytest.approx(expected[name].mean())
    assert scores.means["pixel_accuracy"] == pytest.approx(metrics.accuracy_score(*pair))
