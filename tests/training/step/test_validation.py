import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torchmetrics import MeanMetric

from tests.helpers import fork
from tests.training.step.validating_recipe import LABELS, LOGITS
from toolkit import InputError, RecipeConfig, validate


def test_each_sample_counts_once_on_any_number_of_processes():
    noise = []
    for processes in (1, 3):
        fork("tests/training/step/validating_recipe.py", processes=processes)
        first, *others = (json.loads(Path(f"results-{rank}.json").read_text()) for rank in range(processes))
        assert all(other == first for other in others)
        noise += [first["tensors"]["noise"], first["list"]["noise"]]
        for name, found in first.items():
            rows = np.arange(3 if name == "short" else 23)
            chances, labels = LOGITS[rows].softmax(1).numpy(), LABELS[rows].numpy()
            loss = metrics.log_loss(labels, chances, labels=range(3))
            expected = {"loss": loss, "batch_mean": loss, "per_box": np.average(rows, weights=rows + 1)}
            expected["pearson"] = np.corrcoef(LOGITS[rows, 0], LOGITS[rows, 1])[0, 1]
            if name != "short":
                precision, recall, f1, _ = metrics.precision_recall_fscore_support(labels, chances.argmax(1))
                expected |= {f"recall_{index}": value for index, value in enumerate(recall)}
                expected |= {"set_MulticlassF1Score": f1.mean(), "set_MulticlassPrecision": precision.mean()}
                expected["set_MulticlassAUROC"] = metrics.roc_auc_score(labels, chances, multi_class="ovr")
            assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4), (processes, name)
    assert noise == pytest.approx([noise[0]] * 4)


@pytest.mark.parametrize(
    ("length", "scores", "given", "message"),
    [
        (0, {}, {}, "is empty"),
        (2, torch.ones(2), {}, "Return named values"),
        (2, {}, {"mean": MeanMetric()}, "nothing for the metric mean"),
        (2, {"f1": (1, 2)}, {}, "not in metrics"),
    ],
)
def test_refusals(accelerator, length, scores, given, message):
    with pytest.raises(InputError, match=message):
        validate(nn.Identity(), torch.ones(length), lambda *_: scores, accelerator, RecipeConfig(), metrics=given)


def test_each_module_is_put_back_through_its_own_train(accelerator):
    class Merging(nn.Identity):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging().train(), Merging().eval())
    validate(model, torch.ones(2), lambda model, _: {"merged": model[0].merged}, accelerator, RecipeConfig())
    assert [(each.training, each.merged) for each in model] == [(True, False), (False, True)]
