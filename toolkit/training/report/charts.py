"""Curves as SVG. matplotlib would take seconds for a run's metrics, and a stopped run has few before it is killed."""

import math
from collections.abc import Sequence
from statistics import fmean

from markupsafe import Markup

from toolkit.training.report.templating import render

Curve = list[tuple[int, float, float]]  # step, mean and standard deviation
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")  # safe for colour blindness
_WIDTH, _HEIGHT = 340, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 322, 10, 168
_MAX_POINTS, _MAX_DOTS = 270, 30
_LOG_SCALE_RATIO = 50


def color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def chart(name: str, curves: Sequence[Curve]) -> Markup:
    """One curve for each arm, which may be empty, in a band of one standard deviation."""
    curves = [thinned(curve) for curve in curves]
    values = [value for curve in curves for _, value, _ in curve]
    last_step = max(curve[-1][0] for curve in curves if curve) or 1
    logarithmic = min(values) > 0 and max(values) > _LOG_SCALE_RATIO * min(values) and name != "lr"
    scale = math.log10 if logarithmic else float
    least = min(values) if logarithmic else min(value - spread for curve in curves for _, value, spread in curve)
    low, high = scale(least), scale(max(value + spread for curve in curves for _, value, spread in curve))
    margin = 0.05 * (high - low if high - low > 1e-6 * abs(high) else abs(high) or 1)
    low, high = low - margin, high + margin

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last_step, 1)

    def y(scaled: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (scaled - low) / (high - low), 1)

    def line(index: int, curve: Curve) -> dict[str, object]:
        def points(side: int, part: Curve) -> str:
            return " ".join(f"{x(step)},{y(scale(max(mean + side * spread, least)))}" for step, mean, spread in part)

        band = f"{points(1, curve)} {points(-1, curve[::-1])}" if any(spread for *_, spread in curve) else ""
        dotted = curve if len(curve) <= _MAX_DOTS else curve[-1:]
        dots = [(x(step), y(scale(value)), f"step {step:,}: {value:.4g}") for step, value, _ in dotted]
        dash = 4 * (index // len(_COLORS))
        return {"points": points(0, curve), "band": band, "dots": dots, "color": color(index), "dash": dash}

    ticks = round_ticks(low, high, whole=logarithmic)
    return render(
        "chart.html",
        name=name,
        logarithmic=logarithmic,
        width=_WIDTH,
        height=_HEIGHT,
        left=_LEFT,
        right=_RIGHT,
        y_ticks=[(y(tick), f"{10**tick if logarithmic else tick:.5g}") for tick in ticks],
        x_ticks=[(x(tick), f"{tick:,.0f}") for tick in round_ticks(0, last_step, whole=True)],
        lines=[line(index, curve) for index, curve in enumerate(curves)],
    )


def thinned(curve: Curve) -> Curve:
    """Means of neighbouring points, about one for each pixel."""
    size = math.ceil(len(curve) / _MAX_POINTS) or 1
    groups = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(group[-1][0], fmean(p[1] for p in group), fmean(p[2] for p in group)) for group in groups]


def round_ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """At most six multiples of 1, 2 or 5 times a power of ten."""
    least = max((high - low) / 5, whole)
    unit = 10.0 ** math.floor(math.log10(least))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    return [index * spacing for index in range(math.ceil(low / spacing), math.floor(high / spacing) + 1)]
