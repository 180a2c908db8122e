"""The networks of segmentation-models-pytorch, and a module that a copy's build_model puts in."""

from pathlib import Path

import pytest
import torch
from torch import nn

import toolkit
from recipes import classify, segment
from tests import tiny
from toolkit import InputError


def use_segmenter(*words):
    tiny.write_data("segment")
    tiny.call("segment", "train", " ".join([tiny.WORDS["segment"], *words, "steps=2 run.dir=a"]))
    scores = tiny.call("segment", "evaluate", "run.dir=a")
    assert toolkit.compare_runs(["a"]).rows[0]["val/mean_iou"] == scores.means["mean_iou"]
    tiny.call("segment", "predict", "run.dir=a images=data/images")
    assert len(list(Path("a/predictions/masks").iterdir())) == 7


def export_segmenter():
    tiny.call("segment", "export", "run.dir=a")  # which compares onnxruntime's classes with PyTorch's
    assert "onnxruntime gave PyTorch's class" in Path("a/export-onnx/README.md").read_text()


@pytest.mark.parametrize("kind", ["unet", "deeplabv3plus", "segformer"])
def test_a_network_of_smp_has_the_verbs(kind):
    use_segmenter(f"model.kind={kind}", "microbatch_size=1")
    assert type(toolkit.load_run("a", segment.build_model).model.network).__name__.lower() == kind


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unet", "deeplabv3plus", "segformer"])
def test_a_network_of_smp_is_exported(kind):
    use_segmenter(f"model.kind={kind}")
    export_segmenter()


def test_a_plain_transformer_is_refused_as_a_backbone_of_smp():
    with pytest.raises(InputError, match="upernet takes any"):
        use_segmenter("model.kind=unet", "model.backbone=test_vit")


class Coarse(nn.Conv2d):
    """It answers as torchvision's networks do, and at a quarter of the size as those of transformers do."""

    def forward(self, images):
        return {"out": super().forward(images)}


def test_a_segmenters_build_model_can_return_any_module(monkeypatch):
    monkeypatch.setattr(segment, "build_model", lambda cfg, facts: Coarse(3, 3, 4, stride=4))
    use_segmenter()
    export_segmenter()
    named = f"{tiny.WORDS['segment']} steps=1 data.class_names="
    tiny.call("segment", "train", f"{named}[x,y,z] run.dir=b")
    with pytest.raises(InputError, match="another order"):
        tiny.call("segment", "train", f"{named}[z,y,x] run.init_from=b run.dir=c")


def test_a_classifiers_build_model_can_take_any_network(monkeypatch):
    def build_model(cfg: classify.Config, facts, encoder=None):
        encoder = encoder or classify.build_encoder(cfg, facts)
        encoder.network, encoder.width = nn.Sequential(nn.Conv2d(3, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()), 5
        return classify.Classifier(encoder, len(facts["classes"]))

    monkeypatch.setattr(classify, "build_model", build_model)
    tiny.write_data("classify")
    tiny.call("classify", "train", f"{tiny.WORDS['classify']} mode=linear steps=3 run.dir=linear")
    trained = tiny.call("classify", "train", f"{tiny.WORDS['classify']} optimizer.layer_decay=0.7 steps=3 run.dir=a")
    with pytest.raises(InputError, match="not those of its timm network"):
        tiny.call("classify", "export", "run.dir=a")
    scores = tiny.call("classify", "evaluate", "run.dir=a split=val")
    assert toolkit.compare_runs(["a"]).rows[0]["val/accuracy"] == scores.accuracy
    torch.testing.assert_close(toolkit.load_run("a", build_model).model.state_dict(), trained.state_dict())
