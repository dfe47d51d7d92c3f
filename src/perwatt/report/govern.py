"""A governor's result: in the terminal, and as a page for someone who pays the bill."""

from collections.abc import Callable, Iterator
from pathlib import Path

from perwatt.records.govern_result import Arm, Estimate, GovernResult
from perwatt.records.units import format_seconds
from perwatt.report.charts import BLUE, GREEN, GREY, Chart
from perwatt.report.html import render
from perwatt.report.screen import Screen
from perwatt.report.tables import Shown
from perwatt.wording.phrases import LATENCY_NAMES, NOT_MEASURED, SIMULATED, change, number, percent, seconds
from perwatt.wording.table import Table

STYLES = {"improved": "bold green", "stopped": "bold red"}
PLAIN_NAMES = {"ttft": "Wait for the first word", "tpot": "Time for each token", "e2e": "Whole reply"}


def show_govern(result: GovernResult, folder: Path) -> None:
    screen = Screen()
    screen.text(f"{result.verdict}: {headline(result)}", STYLES.get(result.verdict, "bold"))
    for line in (result.reason, *_savings(result), _simulated(result)):
        screen.text(line)
    screen.table(arms_table(result))
    screen.items("Notes", result.notes)
    screen.path("Page", folder / "report.html")
    screen.show()


def progress_line(result: GovernResult) -> str:
    return f"After {format_seconds(result.duration_s)}: {headline(result)}" + (
        f" {result.reason}" if result.verdict == "stopped" else ""
    )


def headline(result: GovernResult) -> str:
    if (gain := result.gain) is None:
        used = f" The GPUs used {number(result.kwh, 'kWh')}." if result.kwh else ""
        return f"No saving is measured.{used}"
    interval = f"95% interval of the saving: {percent(gain.low)} to {percent(gain.high)}"
    return f"{percent(abs(gain.estimate))} {'less' if gain.estimate >= 0 else 'more'} GPU energy ({interval})."


def arms_table(result: GovernResult) -> Table:
    holdout, governed = result.holdout, result.governed
    rows = [
        ["Blocks", str(holdout.blocks), str(governed.blocks), "", ""],
        ["Requests", number(holdout.requests), number(governed.requests), "", ""],
        ["Mean power", number(holdout.mean_power_w, "W"), number(governed.mean_power_w, "W"), "", ""],
    ]
    for figure, name in LATENCY_NAMES.items():
        before, after = _p95_s(holdout, figure), _p95_s(governed, figure)
        rows.append([f"{name} p95", seconds(before), seconds(after), change(before, after), _limit(result, figure)])
    return Table("", ["", "holdout", "governed", "change", "limit"], rows)


def govern_page(result: GovernResult) -> str:
    return render(
        "govern.html",
        govern=result,
        headline=headline(result),
        savings=list(_savings(result)),
        simulated=_simulated(result),
        tiles=list(_tiles(result)),
        arms=[arms_table(result)],
        timeline=_timeline(result) if result.timeline else None,
    )


def _savings(result: GovernResult) -> Iterator[str]:
    """A saving that is not proved is given no sum."""
    if result.verdict != "improved" or not (result.saved_kwh and result.saved_kwh_per_year):
        return
    price, yearly = result.price_per_kwh, result.saved_kwh_per_year
    worth = f", worth {_between(result.saved_cost, _money)} at {price:g} a kWh" if result.saved_cost else ""
    yield (
        f"In {format_seconds(result.duration_s)} the GPUs used {number(result.kwh, 'kWh')}. The governed blocks saved"
        f" {_between(result.saved_kwh, number, ' kWh')}{worth}."
    )
    yield (
        f"A year of the same traffic, all of it governed, would save {_between(yearly, number, ' kWh')}"
        + (f", worth {_money(yearly.estimate * price)}." if price else ". --price-per-kwh adds what that is worth.")
    )


def _between(value: Estimate, written: Callable[[float], str], unit: str = "") -> str:
    return f"{written(value.estimate)}{unit} ({written(value.low)} to {written(value.high)})"


def _money(amount: float) -> str:
    return f"{amount:,.2f}" if abs(amount) >= 0.1 else number(amount)


def _tiles(result: GovernResult) -> Iterator[Shown]:
    if result.verdict == "improved" and result.saved_kwh:
        yield Shown("Energy saved so far", number(result.saved_kwh.estimate, "kWh"))
        if result.saved_cost:
            yield Shown("Money saved so far", _money(result.saved_cost.estimate))
    else:
        yield Shown("Energy used", number(result.kwh, "kWh"))
    for figure, name in PLAIN_NAMES.items():
        before, after = _p95_s(result.holdout, figure), _p95_s(result.governed, figure)
        known = before is not None and after is not None
        yield Shown(f"{name}, p95", seconds(after), seconds(before) if known else "", change(before, after))


def _timeline(result: GovernResult) -> Chart:
    unit, unit_s = ("Hours", 3600) if result.duration_s > 2 * 3600 else ("Minutes", 60)
    times = [period.start_s / unit_s for period in result.timeline]
    rates = [period.rate_per_s for period in result.timeline]
    data: list[Chart] = [
        {"name": name, "mode": "markers", "marker": {"color": colour}, "x": times, "y": watts}
        for name, colour, watts in (
            ("holdout", GREY, [period.holdout_w for period in result.timeline]),
            ("governed", GREEN, [period.governed_w for period in result.timeline]),
        )
    ]
    data.append({"name": "load", "mode": "lines", "line": {"color": BLUE}, "x": times, "y": rates, "yaxis": "y2"})
    layout = {
        "height": 420,
        "xaxis": {"title": {"text": f"{unit} of running"}, "anchor": "y2"},
        "yaxis": {"title": {"text": "Watts"}, "domain": [0.35, 1], "rangemode": "tozero"},
        "yaxis2": {"title": {"text": "Requests/s"}, "domain": [0, 0.28], "rangemode": "tozero"},
    }
    return {"data": data, "layout": layout}


def _p95_s(arm: Arm, figure: str) -> float | None:
    value: float | None = getattr(arm, f"{figure}_p95_s")
    return value


def _limit(result: GovernResult, figure: str) -> str:
    own = {name.partition("_")[2]: limit_s for name, limit_s in result.slo_s.items() if name.startswith(figure)}
    limits = [f"{'' if name == 'p95' else f'{name} '}{seconds(limit_s)}" for name, limit_s in own.items()]
    flat = [f"+{result.tolerance:.0%}"] if f"{figure}_p95" in result.flat else []
    return ", ".join(limits + flat) or NOT_MEASURED


def _simulated(result: GovernResult) -> str | None:
    return SIMULATED.format(grade="") if result.simulated else None
