"""`run.deterministic=true` on a GPU. Meta tensors take the same paths through PyTorch's Python code."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from torch.utils._python_dispatch import TorchDispatchMode

from toolkit.segmentation import Backbone, U2Net, UPerNet
from toolkit.segmentation.models.deterministic import DeterministicResizing

# The operators behind the list in the docstring of torch.use_deterministic_algorithms.
REFUSED = {
    *(f"upsample_{kind}_backward" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"_upsample_{kind}_aa_backward" for kind in ("bilinear2d", "bicubic2d")),
    *(f"reflection_pad{axes}d_backward" for axes in (1, 2, 3)),
    *(f"{kind}{axes}d_backward" for kind in ("_adaptive_avg_pool", "fractional_max_pool") for axes in (2, 3)),
    *(f"grid_sampler_{axes}d_backward" for axes in (2, 3)),
    *("adaptive_max_pool2d_backward", "avg_pool3d_backward", "max_unpool2d", "max_unpool3d"),
    *("nll_loss2d_forward", "_ctc_loss_backward", "histc", "put_"),
}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


def refused_in_backward(model, deterministic=True):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(deterministic)
    try:
        outputs = model.to("meta")(torch.empty(2, 3, 64, 96, device="meta"))
        with Operators() as operators:
            sum(output.sum() for output in outputs).backward()
    finally:
        torch.use_deterministic_algorithms(before)
    assert "convolution_backward" in operators.names
    return operators.names & REFUSED


def test_a_vit_at_another_size_than_its_own_needs_no_refused_operator():
    model = UPerNet(3, Backbone("test_vit", False, (64, 96)))
    assert "_upsample_bicubic2d_aa_backward" in refused_in_backward(model, deterministic=False)
    assert not refused_in_backward(model)


def test_u2net_needs_none():
    assert not refused_in_backward(U2Net(3, width=0.25))


@pytest.mark.parametrize("size", [(3, 4), (20, 31), (7, 5), (2, 17)])
@pytest.mark.parametrize(("mode", "antialias"), [("bicubic", True), ("bicubic", False), ("bilinear", True)])
def test_the_table_and_its_gradient_equal_timms(size, mode, antialias):
    table, upstream = torch.randn(1, 1 + 7 * 9, 6, requires_grad=True), torch.randn(1, 1 + size[0] * size[1], 6)

    def resized():
        result = resample_abs_pos_embed(table, size, (7, 9), 1, mode, antialias)
        return result, *torch.autograd.grad(result, table, upstream)

    expected = resized()
    with DeterministicResizing(), Operators() as operators:
        torch.testing.assert_close(resized(), expected)
    assert not operators.names & REFUSED


def test_mixed_precision_does_not_round_the_table():
    maps = torch.randn(1, 2, 5, 5)
    with torch.autocast("cpu", torch.bfloat16), DeterministicResizing():
        resized = F.interpolate(maps, 8, mode="bicubic")
    torch.testing.assert_close(resized, F.interpolate(maps, 8, mode="bicubic"))
