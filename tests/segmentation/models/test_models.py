import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from toolkit import InputError
from toolkit.segmentation import Backbone, U2Net, UPerNet, describe_model
from toolkit.segmentation.models.cost import count_flops
from toolkit.segmentation.models.upernet import average_pool


def count(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


@pytest.mark.parametrize(
    ("classes", "variant", "width", "parameters"),
    [
        (2, "u2net", 1, 1_179_110),
        (11, "u2net", 1, 1_210_979),
        (20, "u2net", 1, 1_243_820),
        (11, "u2net", 0.25, 84_995),
        (11, "u2net", 0.5, 314_755),
        (11, "u2net", 2, 4_750_243),
        (1, "u2net_small", 1, 1_128_333),
        (1, "u2net_full", 1, 43_995_469),
    ],
)
def test_u2net_parameter_counts(classes, variant, width, parameters):
    with torch.device("meta"):
        assert count(U2Net(classes, variant, width)) == parameters


def test_u2net_stages_and_cost():
    with torch.device("meta"):
        model = U2Net(20)
    assert [count(stage) for stage in model.encoder] == [66_880, 95_040, 88_064, 81_088, 81_088, 81_088]
    assert [count(stage) for stage in model.decoder] == [154_816, 117_952, 124_928, 131_904, 138_880]
    assert count(model.pooling) == 10_432
    dilations = [[unit.conv.dilation[0] for unit in (*stage.down, *stage.up)] for stage in model.encoder[3:5]]
    assert dilations == [[1, 1, 1, 2, 1, 1, 1], [1, 2, 4, 8, 4, 2, 1]]
    assert count_flops(model, (448, 448)) / 2e9 == pytest.approx(42.2, abs=0.05)
    assert "1,243,820 parameters, 84.3 GFLOPs" in describe_model(model, (448, 448)) and model.training


def test_upernet_decoder_parameter_counts():
    model = UPerNet(11, Backbone("resnet50", pretrained=False, size=(32, 32)))
    parts = [model.pooling], [model.laterals, model.smoothers], [model.fuse], [model.head, model.sharpen]
    assert [count(*part) for part in parts] == [5_247_488, 2_231_296, 262_656, 66_048 + 258 * 11 + 9 * 11**2]


@pytest.mark.parametrize("side", [1, 2, 3, 6])
@pytest.mark.parametrize("size", [(1, 1), (4, 7), (14, 13)])
def test_pooling_matches_torch(side, size):
    maps = torch.randn(2, 3, *size)
    torch.testing.assert_close(average_pool(maps, side), F.adaptive_avg_pool2d(maps, side))


def check_trains_on_one_image(model, outputs):
    for size in ((35, 53), (7, 3)):
        model.zero_grad()
        logits = model(torch.rand(1, 3, *size))
        assert [tuple(maps.shape) for maps in logits] == [(1, 3, *size)] * outputs
        sum(maps.square().mean() for maps in logits).backward()
        assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
        assert all(module.training for module in model.modules())


@pytest.mark.parametrize(("variant", "width"), [("u2net", 0.2), ("u2net_small", 0.1), ("u2net_full", 0.03)])
def test_u2net_takes_any_size_width_and_a_batch_of_one(variant, width):
    check_trains_on_one_image(copy.deepcopy(U2Net(3, variant, width)), outputs=7)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit", "test_mambaout"])
def test_upernet_takes_any_backbone_size_and_a_batch_of_one(name):
    check_trains_on_one_image(UPerNet(3, Backbone(name, pretrained=False, size=(64, 96)), 0.05), outputs=1)


def test_a_backbone_with_one_input_size_is_built_for_ours():
    backbone = Backbone("efficientformerv2_s0", pretrained=False, size=(64, 96))
    assert (backbone.fixed_size, backbone.channels) == ((64, 96), [32, 48, 96, 176])
    assert UPerNet(3, backbone, 0.05)(torch.rand(1, 3, 50, 40))[0].shape == (1, 3, 50, 40)


def test_batchnorm_still_learns_its_statistics_from_one_image():
    model = UPerNet(3, Backbone("test_resnet", pretrained=False, size=(64, 64)), 0.05)
    model(torch.rand(1, 3, 64, 64))
    tracked = [int(branch.norm.num_batches_tracked) for branch in model.pooling.branches]
    assert tracked == [0, 1, 1, 1] and isinstance(model.fuse.norm, nn.BatchNorm2d)


def test_a_saved_backbone_gives_timms_own_features(tmp_path):
    original = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(original, tmp_path / "saved", safe_serialization=True)
    images, about = torch.rand(2, 3, 64, 64), original.pretrained_cfg
    mean, std = (torch.tensor(about[name])[:, None, None] for name in ("mean", "std"))
    features = Backbone("saved", pretrained=True, size=(64, 64)).eval()(images)
    assert [maps.shape[-1] for maps in features] == [16, 8, 4, 2]
    torch.testing.assert_close(features[-1], original.forward_features((images - mean) / std))


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnt18", "Did you mean resnet18"), ("resnet18.no", "cannot load"), ("inception_v3", "Raise data.size")],
)
def test_unusable_backbones(name, message):
    with pytest.raises(InputError, match=message):
        Backbone(name, pretrained=False, size=(32, 32))
