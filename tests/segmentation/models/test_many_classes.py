import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.segmentation.test_losses_and_metrics import losses
from toolkit import segmentation
from toolkit.segmentation import Backbone, U2Net, UPerNet, models
from toolkit.segmentation.losses import IGNORE

CLASSES = 300


@pytest.mark.parametrize("kind", ["u2net", "upernet"])
def test_folded_layers_are_the_same_function_for_less(kind, monkeypatch):
    if kind == "u2net":
        model = U2Net(CLASSES, width=0.05)
    else:
        model = UPerNet(CLASSES, Backbone("test_resnet", False, (32, 32)), 0.05)
        torch.nn.init.normal_(model.sharpen.weight, std=0.02)
    images, cotangent = torch.rand(1, 3, 19, 22), torch.randn(1, CLASSES, 19, 22)

    def run():
        with FlopCounterMode(display=False) as counter:
            logits = model.eval()(images)[0]
        return counter.get_total_flops(), logits, torch.autograd.grad(logits, [*model.parameters()], cotangent)

    flops, *folded = run()
    monkeypatch.setattr(getattr(models, kind), "MANY_CLASSES", 10**6)
    plain_flops, *plain = run()
    assert flops < plain_flops / 3
    torch.testing.assert_close(folded, plain, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("labelled_rows", [0, 3])
def test_picked_losses_equal_the_dense_ones(labelled_rows, monkeypatch):
    logits, weights = (5 * torch.randn(2, CLASSES, 5, 6)).requires_grad_(), torch.rand(CLASSES)
    labels = (50 * torch.randint(6, (2, 5, 6))).short()
    labels[:, labelled_rows:] = IGNORE

    def run():
        terms = losses(logits, labels, weights)
        return terms, [torch.autograd.grad(term.sum(), logits) for term in terms]

    picked = run()
    monkeypatch.setattr(segmentation.losses, "MANY_CLASSES", 10**6)
    torch.testing.assert_close(picked, run())


@pytest.mark.parametrize("stride", [3, 5])
@pytest.mark.parametrize("size", [(32, 64), (45, 35)])
@pytest.mark.parametrize(("kind", "classes"), [("u2net", 3), ("u2net", CLASSES), ("upernet", 3), ("own", 3)])
def test_strided_logits_are_the_full_ones_at_the_middle_of_each_square(kind, classes, size, stride):
    if kind == "u2net":
        model = U2Net(classes, width=0.05)
    elif kind == "upernet":
        model = UPerNet(classes, Backbone("test_resnet", False, (32, 32)), 0.05)
        torch.nn.init.normal_(model.sharpen.weight)
    else:
        model = torch.nn.Conv2d(3, classes, 4, stride=4)
    images = torch.rand(2, 3, *size)
    rows, columns = (torch.arange(side // stride) * stride + stride // 2 for side in size)
    full = [logits[..., rows[:, None], columns] for logits in segmentation.logits_of(model, images)]
    model.loss_stride = stride
    torch.testing.assert_close(segmentation.logits_of(model, images, stride), full, atol=1e-4, rtol=1e-4)
    assert segmentation.strided(images, stride).equal(images[..., rows[:, None], columns])
    assert model.eval()(images)[0].shape[-2:] == size or kind == "own"
