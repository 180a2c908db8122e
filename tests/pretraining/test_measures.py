import math

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.neighbors import KNeighborsClassifier

from toolkit.pretraining import ClassScores, Monitor, features
from toolkit.pretraining.features import Features, collapse_indicators, knn_accuracy


def clusters(count, classes=8):
    labels = torch.arange(count) % classes
    return Features(torch.randn(count, 12) + 2 * torch.eye(12)[labels], labels, torch.arange(count))


@pytest.mark.parametrize(("neighbours", "queries", "temperature"), [(20, 101, 0.07), (1, 32, 0.07), (500, 1, 0.5)])
def test_knn_matches_scikit_learn(neighbours, queries, temperature, monkeypatch):
    monkeypatch.setattr(features, "_SIMILARITIES_AT_ONCE", 1600)
    bank, asked = clusters(200), clusters(queries)
    model = KNeighborsClassifier(min(neighbours, 200), metric="cosine", weights=lambda d: np.exp((1 - d) / temperature))
    votes = model.fit(bank.values, bank.labels).predict_proba(asked.values)
    own = votes[np.arange(queries), asked.labels]
    top5 = ((votes > own[:, None]).sum(1) < 5) & (own > 0)
    expected = model.score(asked.values, asked.labels), top5.mean()
    assert knn_accuracy(bank, asked, neighbours, temperature) == pytest.approx(expected)


def test_knn_with_few_classes_half_precision_and_a_tiny_temperature():
    bank = clusters(30, classes=2)
    assert knn_accuracy(bank._replace(values=bank.values.half()), bank, 20, 1e-4) == (1, 1)


def test_collapse_indicators():
    spread_out = collapse_indicators(torch.randn(4000, 16))
    assert spread_out == pytest.approx({"spread": 1, "mean_cosine": 0, "effective_rank": 16}, abs=0.05)
    collapsed = collapse_indicators(torch.randn(16).expand(50, -1))
    assert collapsed == pytest.approx({"spread": 0, "mean_cosine": 1, "effective_rank": 1}, abs=1e-6)
    on_a_line = collapse_indicators(torch.randn(50, 1) * torch.randn(16))
    assert not Monitor.warning(spread_out) and all(
        map(Monitor.warning, (collapsed, on_a_line, collapse_indicators(torch.zeros(5, 3))))
    )


def test_class_scores_match_scikit_learn():
    logits = clusters(90, classes=3)
    logits = logits._replace(values=logits.values[:, :4] - torch.tensor([0, 0, 0, 99]))
    scores, pair = ClassScores.of(logits, "abcd"), (logits.labels, logits.values.argmax(1))
    expected = metrics.precision_recall_fscore_support(*pair, labels=range(4), zero_division=math.nan)
    for key, values in (("precision", expected[0]), ("recall", expected[1]), ("images", expected[3])):
        np.testing.assert_allclose([row[key] for row in scores.classes.values()], values, rtol=1e-6)
    assert scores.accuracy == metrics.accuracy_score(*pair) and " -" in scores.table()
