"""The signed distance field: positive in free space, in the cube [-1, 1]³."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from toolkit.common.private_names import has_forward_hooks
from toolkit.surface.fields.derivatives import finite_differences
from toolkit.surface.fields.encodings import frequency_encoding, frequency_gradient
from toolkit.surface.fields.hash_grid import HashGrid
from toolkit.surface.kernels.fusing import can_fuse, is_small, layer_parameters, needs_gradient, step_kernels

_SOFTPLUS_SHARPNESS = 100


class Geometry(NamedTuple):
    sdf: Tensor  # (...)
    gradient: Tensor  # (..., 3)
    features: Tensor  # (..., features)


class SignedDistanceField(nn.Module):
    """An MLP on [x, frequencies, grid features] that starts as a rough sphere of `radius`.

    The sphere is `hollow` for a room and solid for an object. The hidden layer after `skip` sees the input again.
    With `share_grid`, the features that it returns end in those of the grid.

    It computes in float32 under autocast too: distances are differenced over fractions of a millimetre.
    """

    cell = math.inf  # the side of the cells of the fused depth that it started from, if it did

    def __init__(
        self,
        grid: HashGrid,
        width: int = 256,
        depth: int = 2,
        features: int = 256,
        octaves: int = 6,
        activation: Literal["relu", "softplus"] = "softplus",
        gradient: Literal["analytic", "4-tap", "6-tap"] = "analytic",
        skip: int | None = None,
        share_grid: bool = False,
        radius: float = 0.9,
        hollow: bool = True,
    ) -> None:
        super().__init__()
        self.grid, self._octaves, self._skip = grid, octaves, skip
        self._share_grid, self.feature_count = share_grid, features + grid.width * share_grid
        self._softplus = activation == "softplus"
        self._numerical, self._taps = gradient != "analytic", 6 if gradient == "6-tap" else 4
        encoded = 3 + 6 * octaves + grid.width
        inputs = [encoded, *(width + encoded * (index == skip) for index in range(1, depth + 1))]
        layers = [nn.Linear(*sizes) for sizes in zip(inputs, [*[width] * depth, features], strict=True)]
        self.to_sdf = nn.Linear(width, 1)
        with torch.no_grad():  # geometric initialisation (Atzmon and Lipman 2020)
            for layer in layers:
                layer.weight.normal_(0, math.sqrt(2 / width))
                layer.bias.zero_()
            layers[0].weight[:, 3:] = 0
            if skip is not None:
                layers[skip].weight[:, width:] = 0
            outwards = -1 if hollow else 1
            self.to_sdf.weight.normal_(outwards * math.sqrt(math.pi / width), 1e-4)
            self.to_sdf.bias.fill_(-outwards * radius)
        self.hidden = nn.ModuleList(map(weight_norm, layers[:-1]))
        self.to_features = weight_norm(layers[-1])
        simple = (depth, octaves, activation) == (1, 0, "relu") and type(grid) is HashGrid and grid.width > 0
        self._tiled = simple and is_small(encoded, width) and is_small(width, features)

    @torch.no_grad()
    def clear_space_around(self, points: Tensor, clearance: float = 0.1) -> int:
        """Move the initial sphere's surface until the (N, 3) cameras are in free space. Returns how many were not."""
        distances = self.distance(points)
        self.to_sdf.bias.add_((clearance - distances.min()).clamp(min=0))
        return int((distances < 0).sum())

    def distance(self, points: Tensor) -> Tensor:
        """(..., 3) to (...): the signed distance alone, at a fraction of the cost of `forward`."""
        if self._can_fuse(points):
            return self._fused(points, full=False)[0]
        with _float32(points):
            flat = points.reshape(-1, 3)
            hidden = encoding = self._encode(flat, self.grid(flat)[0])
            for index, layer in enumerate(self.hidden):
                hidden = self._activate(layer(torch.cat([hidden, encoding], 1) if index == self._skip else hidden))
            return self.to_sdf(hidden).view(points.shape[:-1])

    def forward(self, points: Tensor, valid: Tensor | None = None) -> Geometry:
        """At `points` (..., 3). Those that are not `valid` (...) cost nothing, and get zeros."""
        if valid is not None:
            return Geometry(*(spread(values, valid) for values in self.forward(points[valid])))
        if self._can_fuse(points) and not self._numerical:
            return Geometry(*self._fused(points, full=True))
        with _float32(points):
            flat = points.reshape(-1, 3)
            from_grid = self.grid(flat, jacobian=not self._numerical)
            grid_features, jacobian = from_grid.split([1, len(from_grid) - 1])
            hidden = encoding = self._encode(flat, grid_features.squeeze(0))
            trail = []
            for index, layer in enumerate(cast(Iterable[nn.Linear], self.hidden)):
                weight = layer.weight
                if index == self._skip:
                    hidden = torch.cat([hidden, encoding], 1)
                hidden = self._activate(F.linear(hidden, weight, layer.bias))
                trail.append((weight, hidden))
            sdf = self.to_sdf(hidden).squeeze(1)
            features = self._activate(self.to_features(hidden))
            if self._share_grid:
                features = torch.cat([features, grid_features.squeeze(0).T], 1)
            if self._numerical:
                gradient, _ = finite_differences(self.distance, flat, sdf, self.grid.epsilon, self._taps)
            else:
                gradient = self._chain_rule(trail, encoding, jacobian)
        shape = points.shape[:-1]
        return Geometry(sdf.view(shape), gradient.view(*shape, 3), features.view(*shape, -1))

    def laplacian(self, points: Tensor, sdf: Tensor) -> Tensor:
        """By finite differences in every mode: a ReLU network on a linear grid has no curvature within a cell."""
        return finite_differences(self.distance, points, sdf, self.grid.epsilon, self._taps)[1]

    def _can_fuse(self, points: Tensor) -> bool:
        fits = self._tiled and can_fuse(points) and self.grid.backend == "numba" and points.shape[-1] == 3
        return fits and not needs_gradient(points) and not has_forward_hooks(self.grid)

    def _fused(
        self, points: Tensor, full: bool, start: tuple[np.ndarray, np.ndarray] | None = None, gain: float = 1.0
    ) -> tuple[Tensor, ...]:
        """start + gain · network in one operation: all of `Geometry` if `full`, or else the distance alone."""
        grid, kernels, count = self.grid, step_kernels("sdf"), math.prod(points.shape[:-1])
        start = start or (np.zeros(count, np.float32), np.zeros((count * full, 3), np.float32))
        options = kernels.Options(
            grid.layout, grid.active_levels, grid.accumulates_in_place, self._share_grid, start, gain
        )
        parameters = layer_parameters(*self.hidden, self.to_sdf, *([self.to_features] if full else []))
        return kernels.Network.apply(options, points, grid.table, *parameters)

    def _encode(self, points: Tensor, grid_features: Tensor) -> Tensor:
        """(N, 3) and (channels, N) to (N, inputs). It is stored channel by channel, as the grid writes it."""
        frequencies = [frequency_encoding(points, self._octaves).T] if self._octaves else []
        return torch.cat([points.T.contiguous(), *frequencies, grid_features]).T

    def _activate(self, x: Tensor) -> Tensor:
        return F.softplus(x, beta=_SOFTPLUS_SHARPNESS) if self._softplus else x.relu_()

    def _chain_rule(self, trail: list[tuple[Tensor, Tensor]], encoding: Tensor, jacobian: Tensor) -> Tensor:
        """∇f, written out. Unlike `autograd.grad` it needs no double backward, and works without a graph."""
        upstream = self.to_sdf.weight.T  # (width, 1), then (inputs of a layer, N)
        skipped = None
        for index, (weight, output) in reversed(list(enumerate(trail))):
            slope = -torch.expm1(-_SOFTPLUS_SHARPNESS * output) if self._softplus else output.detach().sign()
            # While it is the same for all points, scaling the weights is cheaper than scaling the slopes.
            shared = upstream.shape[1] == 1
            upstream = (upstream * weight).T @ slope.T if shared else weight.T @ (upstream * slope.T)
            if index == self._skip:
                upstream, skipped = upstream.split([output.shape[1], encoding.shape[1]])
        if skipped is not None:
            upstream = upstream + skipped
        by_position, by_frequency, by_grid = upstream.split([3, 6 * self._octaves, self.grid.width])
        gradient = (by_position + (jacobian * by_grid).sum(1)).T.contiguous()
        if self._octaves:
            gradient = gradient + frequency_gradient(encoding[:, 3 : 3 + 6 * self._octaves], by_frequency.T)
        return gradient


def spread(values: Tensor, valid: Tensor) -> Tensor:
    """The inverse of `dense[valid]`, with zeros elsewhere."""
    return values.new_zeros(*valid.shape, *values.shape[1:]).index_put((valid,), values)


def _float32(like: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)
