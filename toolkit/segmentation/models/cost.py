"""How large a network is."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from toolkit.segmentation.models.layers import Standardize


def count_flops(model: nn.Module, size: tuple[int, int], channels: int | None = None) -> int:
    """Of the convolutions and matrix products in one image's forward pass. A multiply-add counts as two."""
    channels = channels or next((len(layer.mean) for layer in model.modules() if isinstance(layer, Standardize)), 3)
    image = torch.zeros(1, channels, *size, device=next(model.parameters()).device)
    was_training = model.training
    with FlopCounterMode(display=False) as counter:  # under no_grad it fails on a view of a trainable parameter
        model.eval()(image)
    model.train(was_training)
    return counter.get_total_flops()


def describe_model(model: nn.Module, size: tuple[int, int], channels: int | None = None) -> str:
    """A line for the log: layers, parameters, and the FLOPs for one image of (height, width) `size`."""
    layers = sum(any(True for _ in module.parameters(recurse=False)) for module in model.modules())
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return (
        f"{type(model).__name__}: {layers} layers with weights, {parameters:,} parameters, "
        f"{count_flops(model, size, channels) / 1e9:.3g} GFLOPs (two per multiply-add) for a {size[1]}x{size[0]} input"
    )
