"""The first place where two trials part."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from toolkit.commands.checking.snapshots import Digests, Snapshot

Steps = Mapping[int, Snapshot]
_ROUNDING = 0.01  # of a gradient's L2 norm; a sampler that rounds to the other side of a cell moves it this far
_NEGLIGIBLE = 1e-4  # of the step's largest gradient norm; that of a bias before BatchNorm is all rounding


class Difference(NamedTuple):
    step: int
    what: str
    remark: str = ""

    def __str__(self) -> str:
        return f"The first difference is in step {self.step}: {self.what}{self.remark}."


def differing(a: Digests, b: Digests) -> list[str]:
    return [name for name in a if name in b and a[name] != b[name]]


def first_exact_difference(a: Steps, b: Steps) -> Difference | None:
    for step in sorted(a.keys() & b.keys()):
        one, other = a[step], b[step]
        if one.samples != other.samples:
            return Difference(step, "the samples")
        if names := [name for name, rate in one.rates.items() if other.rates.get(name, rate) != rate]:
            return Difference(
                step, "the learning rate", f" ({other.rates[names[0]]:.6g}, not {one.rates[names[0]]:.6g})"
            )
        if names := unequal_gradients(one, other):
            return Difference(step, f"the gradient of {list_some(names, 1)}")
        if names := differing(one.after, other.after) or sorted(one.after.keys() ^ other.after.keys()):
            return Difference(step, list_some(names, 1))
    return None


def unequal_gradients(a: Snapshot, b: Snapshot) -> list[str]:
    absent = np.zeros(0)
    names = a.gradients | b.gradients
    return [
        name for name in names if a.gradients.get(name, absent).tobytes() != b.gradients.get(name, absent).tobytes()
    ]


def first_difference_beyond_rounding(a: Steps, b: Steps) -> Difference | None:
    for step in sorted(a.keys() & b.keys()):
        one, other = a[step], b[step]
        for name, rate in one.rates.items():
            if not np.isclose(other.rates.get(name, rate), rate, rtol=1e-6, atol=0):
                return Difference(step, "the learning rate", f" ({other.rates[name]:.6g}, not {rate:.6g})")
        norms = {name: float(np.linalg.norm(gradient)) for name, gradient in one.gradients.items()}
        floor = _NEGLIGIBLE * max(norms.values(), default=0)
        for name in one.gradients | other.gradients:
            found, norm = other.gradients.get(name, np.zeros(1)), norms.get(name, 0)
            error = float(np.linalg.norm(found - one.gradients.get(name, 0)))
            if not error <= _ROUNDING * norm + floor:
                ratio = np.linalg.norm(found) / (norm or np.nan)
                sizes = f", by {error / norm:.0%} ({ratio:.2f} times the norm)" if norm else ""
                return Difference(step, f"the gradient of {name}", sizes)
    return None


def norm_ratio(a: Steps, b: Steps) -> float:
    """The L2 norm of b's whole gradient over a's, in the median step. Other noise leaves it near 1."""

    def norm(snapshot: Snapshot) -> float:
        return math.hypot(*(float(np.linalg.norm(gradient)) for gradient in snapshot.gradients.values()))

    ratios = [norm(b[step]) / norm(a[step]) for step in a.keys() & b.keys() if norm(a[step])]
    return float(np.median(ratios)) if ratios else 1.0


def only_weighs_otherwise(joined: Steps, halves: Steps, first: Steps) -> bool:
    """Whether two microbatches in one pass give a g₁ + (1 − a) g₂ in place of (g₁ + g₂) / 2, which `halves` has.

    That is the mark of a mean over elements that the two hold in unequal numbers. A loss that ties samples together
    leaves the line through g₁ and g₂.
    """
    on_the_line = []
    for step in joined.keys() & halves.keys() & first.keys():
        own = halves[step].gradients
        mean, whole, g1 = (
            np.concatenate([each[step].gradients.get(name, 0 * own[name]) for name in own], dtype=np.float64)
            for each in (halves, joined, first)
        )
        error, line = whole - mean, g1 - mean
        if np.linalg.norm(error) > _ROUNDING * np.linalg.norm(mean) / 10 and line.any():
            on_the_line.append(abs(error @ line) > 0.999 * np.linalg.norm(error) * np.linalg.norm(line))
    return bool(on_the_line) and all(on_the_line)


def list_some(names: Iterable[str], most: int = 3) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
