"""Predicted against measured, for the docs."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import StrMethodFormatter

from calibration.holdout import Result


def draw(results: dict[str, list[Result]], latencies: dict[str, list[tuple[float, float]]], path: Path) -> None:
    figure, ((speed, energy), (caps, replay)) = plt.subplots(2, 2, figsize=(11, 9.5), layout="constrained")
    figure.suptitle("Simulated against measured, on data left out of the fit")
    for axes, name, unit in ((speed, "tokens_per_s", "tokens per second"), (energy, "joules", "joules per token")):
        for (title, some), marker in zip(results.items(), "osD^<>vP", strict=True):
            axes.scatter(
                *zip(*(result.pair(name) for result in some), strict=True), s=14, marker=marker, alpha=0.7, label=title
            )
        axes.set(xscale="log", yscale="log", title=unit.capitalize(), xlabel="measured", ylabel="simulated")
        _diagonal(axes)
    _caps(caps, results["H100 SXM caps"])
    for name, pairs in latencies.items():
        replay.scatter(*zip(*pairs, strict=True), s=8, alpha=0.7, label=name)
    replay.set(title="RTX 4090 under overload, each request", xlabel="measured, s", ylabel="simulated, s")
    _diagonal(replay)
    figure.savefig(path, dpi=90)


def _diagonal(axes) -> None:
    low, high = axes.dataLim.min.min(), axes.dataLim.max.max()
    axes.fill_between(
        [low, high], [0.9 * low, 0.9 * high], [1.1 * low, 1.1 * high], color="0.85", zorder=0, label="±10%"
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.legend(frameon=False)


def _caps(axes, results: list[Result]) -> None:
    """Each load's energy relative to its own at the highest cap, so that four curves share an axis."""
    loads: dict[str, list[Result]] = {}
    for result in results:
        point = result.point
        label = f"{'prefill' if point.output == 1 else 'decode'}, {point.streams} in flight"
        loads.setdefault(label, []).append(result)
    for label, some in loads.items():
        some.sort(key=lambda result: -result.point.power_limit_w)
        limits, top = [result.point.power_limit_w for result in some], some[0].pair("joules")[0]
        (line,) = axes.plot(limits, [result.pair("joules")[1] / top for result in some], label=label)
        axes.scatter(limits, [result.pair("joules")[0] / top for result in some], s=20, color=line.get_color())
    axes.set(
        title="H100 SXM by power limit (dots measured, lines simulated)",
        xlabel="power limit, W",
        ylabel="joules per token, over those measured at 700 W",
    )
    axes.legend(frameon=False)
