"""The hash grid's CPU kernels beside the same work in ordinary Numba, on one thread: python benchmarks/lanes.py

The ordinary version works on blocks of M points, in loops that Numba can vectorise, and has fastmath on.
"""

import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F
from numba import float32, njit, uint32, uint64

from toolkit.surface.kernels.grid import cpu as grid_numba
from toolkit.surface.kernels.grid.layout import HASH_Y, HASH_Z, GridLayout, make_layout

Array = np.ndarray
BLOCK = 256
GRIDS = {"default": (8, 16, 256, 16), "paper": (16, 16, 2048, 19)}
# What a step of 512 rays asks of the grid: points per ray, planes of output, and whether it is the backward pass.
PASSES = {"queries": (32, 1, False), "with Jacobian": (21, 4, False), "backward": (21, 4, True)}
kernel = njit(_nrt=False, fastmath=True, error_model="numpy")


@kernel
def locate(x: Array, scale: float, cells: Array, weights: Array, slopes: Array) -> None:
    for i in range(len(x)):
        clamped = min(max(x[i], float32(-1)), float32(1))
        position = (clamped + float32(1)) * float32(0.5) * scale + float32(0.5)
        cells[i] = cell = np.int32(position)
        weights[i], slopes[i] = position - float32(cell), scale * float32(0.5) if clamped == x[i] else float32(0)


@kernel
def find_rows(cells: Array, count: int, side: int, size: int, rows: Array) -> None:
    x, y, z = cells[0], cells[1], cells[2]
    for corner in range(8):
        dx, dy, dz, own = uint32(corner & 1), uint32(corner >> 1 & 1), uint32(corner >> 2), rows[corner]
        if side:
            for i in range(count):
                row = uint32(x[i] + dx + uint32(y[i] + dy + uint32(z[i] + dz) * side) * side)
                own[i] = min(row, uint32(row - size))
        else:
            for i in range(count):
                mixed = uint32(uint32(y[i] + dy) * uint32(HASH_Y)) ^ uint32(uint32(z[i] + dz) * uint32(HASH_Z))
                own[i] = (uint32(x[i] + dx) ^ mixed) & uint32(size - 1)


@kernel
def lerp(low: float, high: float, weight: float) -> float:
    return low + weight * (high - low)


@kernel
def interpolate(c: Array, weights: Array, out: Array) -> None:
    for i in range(len(out)):
        u, v, w = weights[0, i], weights[1, i], weights[2, i]
        low = lerp(lerp(c[0, i], c[1, i], u), lerp(c[2, i], c[3, i], u), v)
        out[i] = lerp(low, lerp(lerp(c[4, i], c[5, i], u), lerp(c[6, i], c[7, i], u), v), w)


@kernel
def differentiate(c: Array, axis: int, weights: Array, slopes: Array, out: Array) -> None:
    first, second = (axis + 1) % 3, (axis + 2) % 3
    a, p, q = 1 << axis, 1 << first, 1 << second  # the corners' bits
    for i in range(len(out)):
        low = lerp(c[a, i] - c[0, i], c[p + a, i] - c[p, i], weights[first, i])
        high = lerp(c[q + a, i] - c[q, i], c[7, i] - c[p + q, i], weights[first, i])
        out[i] = slopes[axis, i] * lerp(low, high, weights[second, i])


@kernel
def corner_gradients(c: Array, weights: Array, slopes: Array, value: Array, x: Array, y: Array, z: Array) -> None:
    for corner in range(8):
        bx, by, bz = float32(corner & 1), float32(corner >> 1 & 1), float32(corner >> 2)
        ox, oy, oz = float32(1) - bx, float32(1) - by, float32(1) - bz
        sx, sy, sz = bx - ox, by - oy, bz - oz
        for i in range(len(value)):
            u, v, w = ox + sx * weights[0, i], oy + sy * weights[1, i], oz + sz * weights[2, i]
            across = y[i] * slopes[1, i] * sy * w + z[i] * slopes[2, i] * sz * v
            c[corner, i] = (value[i] * u + x[i] * slopes[0, i] * sx) * v * w + u * across


@njit(fastmath=True, error_model="numpy")
def one_level(xyz: Array, table: Array, out: Array, channel: int, scale: float, side: int, backward: bool) -> None:
    cells, rows = np.empty((3, BLOCK), np.uint32), np.empty((8, BLOCK), np.uint32)
    weights, slopes = np.empty((3, BLOCK), np.float32), np.empty((3, BLOCK), np.float32)
    values = np.empty((2, 8, BLOCK), np.float32)  # (feature, corner, M)
    for start in range(0, xyz.shape[1], BLOCK):
        stop = min(start + BLOCK, xyz.shape[1])
        for axis in range(3):
            locate(xyz[axis, start:stop], scale, cells[axis], weights[axis], slopes[axis])
        find_rows(cells, stop - start, uint32(side), uint32(len(table) // 2), rows)
        for corner in range(0 if backward else 8):
            for i in range(stop - start):
                entry = uint64(rows[corner, i]) * uint64(2)
                values[0, corner, i], values[1, corner, i] = table[entry], table[entry + uint64(1)]
        for feature in range(2):
            own, value = channel + feature, out[0, channel + feature, start:stop]
            if backward:
                x, y, z = out[1, own, start:stop], out[2, own, start:stop], out[3, own, start:stop]
                corner_gradients(values[feature], weights, slopes, value, x, y, z)
            else:
                interpolate(values[feature], weights, value)
                for axis in range(len(out) - 1):
                    differentiate(values[feature], axis, weights, slopes, out[1 + axis, own, start:stop])
        for i in range(stop - start if backward else 0):
            for corner in range(8):
                entry = uint64(rows[corner, i]) * uint64(2)
                table[entry] += values[0, corner, i]
                table[entry + uint64(1)] += values[1, corner, i]


def ordinary(points: torch.Tensor, table: torch.Tensor, layout: GridLayout, out: torch.Tensor, backward: bool) -> None:
    xyz = np.ascontiguousarray(points.numpy().T)
    for level in range(layout.levels):
        rows = table.numpy()[layout.offsets[level] : layout.offsets[level + 1]].ravel()
        one_level(xyz, rows, out.numpy(), 2 * level, layout.scales[level], layout.sides[level], backward)


def shipped(points: torch.Tensor, table: torch.Tensor, layout: GridLayout, out: torch.Tensor, backward: bool) -> None:
    if backward:
        grid_numba.scatter(points, out, layout, layout.levels, table)
    else:
        grid_numba.gather(points, table, layout, layout.levels, out)


def compare(layout: GridLayout, samples: int, planes: int, backward: bool) -> list[float]:
    """The median milliseconds of both versions, which take turns."""
    origins, directions = torch.rand(512, 1, 3) * 0.6 - 0.3, F.normalize(torch.randn(512, 1, 3), dim=-1)
    points = (origins + directions * torch.rand(512, samples, 1).sort(1).values * 0.7).view(-1, 3)
    tables = torch.randn(int(layout.offsets[-1]), 2).repeat(2, 1, 1)
    outs = torch.randn(planes, 2 * layout.levels, len(points)).repeat(2, 1, 1, 1)
    seconds: tuple[list[float], ...] = [], []
    for _ in range(100):
        for version, table, out, times in zip((shipped, ordinary), tables, outs, seconds, strict=True):
            started = time.perf_counter()
            version(points, table, layout, out, backward)
            times.append(time.perf_counter() - started)
    ours, theirs = tables if backward else outs
    # Rounding may put a point into the next cell, whose slope is another.
    assert (ours - theirs).abs().mean() < 1e-3 * ours.abs().mean(), "the two versions disagree"
    return [1e3 * statistics.median(times) for times in seconds]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{'grid':10}{'pass':16}{'lanes ms':>10}{'ordinary ms':>13}")
    for name, shape in GRIDS.items():
        rows = {title: compare(make_layout(*shape, 0), *work) for title, work in PASSES.items()}
        rows["all three"] = np.sum(list(rows.values()), 0).tolist()
        for title, (with_lanes, without) in rows.items():
            print(f"{name:10}{title:16}{with_lanes:10.2f}{without:13.2f}")
