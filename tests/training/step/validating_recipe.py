"""Writes what `validate` finds for data sets of each kind and of awkward lengths, as results-RANK.json."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import classification

import toolkit
from tests.streams import Counter

GENERATOR = torch.Generator().manual_seed(0)
LOGITS, LABELS = torch.randn(23, 3, generator=GENERATOR), torch.randint(3, (23,), generator=GENERATOR)


def score(model, batch):
    rows = batch.data[0]
    logits, labels = model(LOGITS[rows]), LABELS[rows]
    return {
        "loss": F.cross_entropy(logits, labels, reduction="none"),
        "batch_mean": F.cross_entropy(logits, labels),
        "per_box": rows.repeat_interleave(rows + 1),
        "noise": batch.noise.rand("x"),
        "recall": (logits, labels),
        "set": (logits, labels),
        "pearson": (logits[:, 0], logits[:, 1]),
    }


if __name__ == "__main__":
    cfg, results = toolkit.RecipeConfig(batch_size=12, microbatch_size=4), {}
    accelerator = toolkit.make_accelerator(cfg.run)
    model = accelerator.prepare(nn.Sequential(nn.PReLU(init=1), nn.Dropout()))
    model = torch.compile(model, backend="eager")
    wrapped = list(model.modules())
    kinds = classification.MulticlassF1Score, classification.MulticlassPrecision, classification.MulticlassAUROC
    metrics = {
        "recall": classification.MulticlassRecall(3, average=None),
        "set": torchmetrics.MetricCollection({kind.__name__: kind(3) for kind in kinds}),
        "pearson": torchmetrics.PearsonCorrCoef(),
    }
    with_workers = toolkit.RecipeConfig(batch_size=12, microbatch_size=4, run={"workers": 2})
    for name, dataset, settings in [
        ("tensors", TensorDataset(torch.arange(23)), cfg),
        ("list", [(row,) for row in range(23)], with_workers),
        ("stream", toolkit.Stream(Counter(23), lambda sample: (sample["cls"],)), cfg),
        ("stream with workers", toolkit.Stream(Counter(23), lambda sample: (sample["cls"],)), with_workers),
        ("short", TensorDataset(torch.arange(3)), cfg),
    ]:
        for _ in range(2):
            results[name] = toolkit.validate(model, dataset, score, accelerator, settings, metrics=metrics)
    assert list(model.modules()) == wrapped and all(module.training for module in model.modules())
    Path(f"results-{accelerator.process_index}.json").write_text(json.dumps(results))
