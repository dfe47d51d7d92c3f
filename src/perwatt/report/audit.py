"""An audit's answer in the terminal and on its page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from perwatt.records.audit_result import AuditResult, ModelAudit, Option, Total, Use
from perwatt.records.settings import format_settings
from perwatt.records.units import format_seconds
from perwatt.report.charts import BLUE, GREEN, GREY, Chart
from perwatt.report.html import render
from perwatt.report.screen import Screen
from perwatt.report.terminal import add_notes
from perwatt.wording.phrases import NOT_MEASURED, change, goal_figure, number, percent, seconds
from perwatt.wording.table import Table

MOST_OF_THE_ENERGY = 0.5
MODELS_SHOWN = 6  # without --verbose; the largest come first
SIMULATED = "The options are simulated, and scaled to what was measured. Prove one before you deploy it."


def show_audit(result: AuditResult, folder: Path) -> None:
    screen = Screen()
    first, *others = answer_lines(result)
    screen.text(first, style="bold")
    for line in others:
        screen.text(line, hang=2)
    screen.table(models_table(result), detail=[place >= MODELS_SHOWN for place in range(len(result.models))])
    screen.table(options_table("Option (simulated)", result.total))
    for model, name in zip(result.models, model_names(result), strict=True):
        screen.table(options_table(f"{name} (simulated)", model), detail=True)
        screen.items("", (line for option in proofs(model) for line in option), detail=True)
    add_notes(screen, result.note_details)
    screen.path("Report", folder / "report.html")
    if result.total.options:
        screen.next("the report has each model's settings, and the command that proves them.")
    screen.show()


def audit_page(result: AuditResult) -> str:
    models = [
        {
            "name": name,
            "chart": hours_chart(model),
            "tables": [[options_table("Option (simulated)", model)], [facts_table(model), hours_table(model)]],
            "proofs": list(proofs(model)),
        }
        for model, name in zip(result.models, model_names(result), strict=True)
    ]
    return render(
        "audit.html",
        audit=result,
        lines=answer_lines(result),
        caution=SIMULATED,
        options=options_table("Option (simulated)", result.total),
        measured=models_table(result),
        models=models,
        simulated=None,
        tiles=[],
    )


def answer_lines(result: AuditResult) -> list[str]:
    total = result.total
    options = {option.name: option for option in total.options}
    lines = [_fewer_line(total, options.get("fewer-replicas") or options.get("replicas-by-hour"))]
    if flat := options.get("flat-latency"):
        saving = f"{percent(flat.gain)} less energy{_saves(total, flat)}"
        lines.append(f"At flat latency it would use {saving} (simulated).")
    return [*_idle_lines(total), _today_line(result), *filter(None, [*lines, _left_out_line(result)])]


def _left_out_line(result: AuditResult) -> str | None:
    """A saving must not be taken for the whole fleet's where some models could not be simulated."""
    if not (count := sum(note.code == "not-simulated" for note in result.note_details)):
        return None
    return f"No saving is counted for {count} of {_counted(len(result.models), 'model')}: see the notes."


def _today_line(result: AuditResult) -> str:
    total, replicas = result.total, sum(model.replicas for model in result.models)
    fleet = _counted(replicas, "replica") if total.gpus is None else _counted(total.gpus, "GPU")
    simulated = any(model.gpu_source != "dcgm" and model.kwh_per_day is not None for model in result.models)
    kwh = "unknown energy" if total.kwh_per_day is None else f"{number(total.kwh_per_day, 'kWh')} a day"
    costs = _costs(total.rent_per_day, total.electricity_per_day)
    period = (
        f"{result.duration_s / 86400:.3g} days" if result.duration_s > 2 * 86400 else format_seconds(result.duration_s)
    )
    if total.kwh_per_day is not None and (lacking := sum(model.kwh_per_day is None for model in result.models)):
        kwh += f" without {_counted(lacking, 'model')} whose energy is unknown"
    return f"Over {period}: {fleet}{f', {costs}' if costs else ''}, {kwh}{' (simulated)' * simulated}."


def _idle_lines(total: Total) -> list[str]:
    if (share := total.idle_energy_share or 0) <= MOST_OF_THE_ENERGY:
        return []
    return [
        f"Idle draw is most of this fleet's energy: {percent(share)}.",
        "What helps is fewer replicas, scaling to zero, and the idle switch CUDA_DISABLE_PERF_BOOST=1. The last two "
        "slow the first request after a rest.",
    ]


def _fewer_line(total: Total, option: Option | None) -> str | None:
    if not option:
        return None
    gpus = round((total.mean_gpus or 0) - (option.mean_gpus or 0), 1)
    freed = f"{option.name.replace('-', ' ').capitalize()} would free "
    freed += _counted(int(gpus), "GPU") if gpus.is_integer() else f"{gpus} GPUs on average"
    worst = max(option.latency_change, key=option.latency_change.__getitem__, default=None)
    cost = f" At worst, {goal_figure(worst)} changes by {_change(option, worst)}." if worst else ""
    return f"{freed}{_saves(total, option)} (simulated).{cost}"


def _saves(before: Use, after: Use) -> str:
    rent, electricity = (
        None if then is None or now is None else now - then
        for now, then in (
            (before.rent_per_day, after.rent_per_day),
            (before.electricity_per_day, after.electricity_per_day),
        )
    )
    return f", and save {costs}" if (costs := _costs(rent, electricity)) else ""


def _costs(rent: float | None, electricity: float | None) -> str:
    parts = [f"{number(cost)} in {name}" for name, cost in (("rent", rent), ("electricity", electricity)) if cost]
    return f"{' and '.join(parts)} a day" if parts else ""


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _change(option: Option, metric: str) -> str:
    if (share := option.latency_change.get(metric)) is None:
        return NOT_MEASURED
    return f"x{1 + share:.1f}" if share >= 1 else f"{round(share, 2) + 0:+.0%}"


def model_names(result: AuditResult) -> list[str]:
    """A name that several entries have is told apart by their place, or else by their hardware."""
    names = Counter(model.model for model in result.models)
    places = Counter((model.model, model.cluster, model.namespace) for model in result.models)

    def name_of(model: ModelAudit) -> str:
        if places[model.model, model.cluster, model.namespace] > 1:
            return f"{model.model} on {(model.gpus or 0) // max(model.replicas, 1)} x {model.gpu}"
        place = "/".join(filter(None, [model.cluster, model.namespace]))
        return f"{model.model} in {place}" if names[model.model] > 1 and place else model.model

    return list(map(name_of, result.models))


def models_table(result: AuditResult) -> Table:
    rows = [
        [
            name,
            *map(number, (model.replicas, model.gpus, model.mean_rate_per_s, model.peak_rate_per_s)),
            seconds(model.ttft_p95_s),
            seconds(model.tpot_mean_s),
            number(model.kwh_per_day),
            percent(model.idle_share),
        ]
        for model, name in zip(result.models, model_names(result), strict=True)
    ]
    return Table("", ["Model", "Replicas", "GPUs", "Req/s", "Peak", "TTFT p95", "TPOT", "kWh/day", "Idle"], rows)


def options_table(title: str, now: Total | ModelAudit) -> Table:
    """Latencies are the change of each p95, at the load where it is worst."""
    priced = [
        (name, key) for name, key in (("Rent", "rent_per_day"), ("Elec.", "electricity_per_day")) if getattr(now, key)
    ]
    options: Sequence[Option] = now.options

    def cells(use: Use) -> list[str]:
        varies = use.mean_gpus is not None and abs(use.mean_gpus - (use.gpus or 0)) >= 0.1
        gpus = f"{use.mean_gpus:.1f} avg" if varies else number(use.gpus)
        costs = [number(getattr(use, key)) for _, key in priced]
        return [gpus, *costs, number(use.kwh_per_day), number(use.peak_power_w)]

    rows = [["today", *cells(now), "", "", "", ""]] * bool(options) + [
        [option.name, *cells(option), change(1, 1 - option.gain)]
        + [_change(option, f"{name}_p95") for name in ("ttft", "tpot", "e2e")]
        for option in options
    ]
    headers = [title, "GPUs", *(name for name, _ in priced), "kWh/day", "Peak W", "Energy", "TTFT", "TPOT", "E2E"]
    return Table("", headers, rows)


def proofs(model: ModelAudit) -> Iterator[tuple[str, str]]:
    """Each option's settings, and the command that proves it."""
    for option in model.options:
        table = " ".join(map(str, option.replicas_by_hour or []))
        settings = f"from 00:00 UTC, {table}" if table else format_settings(option.settings)
        yield f"{option.name}: {settings}", f"`{option.command}`"


def facts_table(model: ModelAudit) -> Table:
    shares = {"Prompt tokens from the cache": model.cached_prompt_share, "Draft tokens accepted": model.acceptance}
    shares |= {"Idle draw, of the energy": model.idle_energy_share}
    rows = [
        ["Engine", model.engine],
        ["GPU", f"{model.gpu or NOT_MEASURED}{' (a guess)' * (model.gpu_source == 'guessed')}"],
        ["Mean prompt and reply", f"{number(model.mean_prompt_tokens)} and {number(model.mean_output_tokens)} tokens"],
        ["TTFT, mean and p95", f"{seconds(model.ttft_mean_s)} and {seconds(model.ttft_p95_s)}"],
        ["End-to-end p95", seconds(model.e2e_p95_s)],
        *([name, percent(share)] for name, share in shares.items() if share is not None),
        *([f"Simulated {name} beside the measured", f"{error:+.0%}"] for name, error in model.simulator_error.items()),
    ]
    return Table("", [], rows)


def hours_table(model: ModelAudit) -> Table:
    """For an autoscaler."""
    table = next((option.replicas_by_hour for option in model.options if option.replicas_by_hour), [])
    starts = [hour for hour, count in enumerate(table) if hour == 0 or count != table[hour - 1]]
    rows = [[f"{a:02}:00 to {b:02}:00", str(table[a])] for a, b in zip(starts, [*starts[1:], 24], strict=False)]
    return Table("", ["UTC (simulated)", "Replicas"], rows)


def hours_chart(model: ModelAudit) -> Chart:
    hours = [hour.hour for hour in model.hours]
    data = [
        {"type": "bar", "name": "mean", "y": [hour.mean_rate_per_s for hour in model.hours], "marker": {"color": BLUE}},
        {"name": "busiest minute", "y": [hour.peak_rate_per_s for hour in model.hours], "line": {"color": GREY}},
        {"name": "power", "y": [hour.mean_power_w for hour in model.hours], "line": {"color": GREEN}, "yaxis": "y2"},
    ]
    layout = {
        "height": 280,
        "xaxis": {"title": {"text": "Hour of the day (UTC)"}, "dtick": 3},
        "yaxis": {"title": {"text": "Requests/s"}, "rangemode": "tozero"},
        "yaxis2": {
            "title": {"text": "W"},
            "rangemode": "tozero",
            "overlaying": "y",
            "side": "right",
            "showgrid": False,
        },
    }
    return {"data": [trace | {"x": hours} for trace in data], "layout": layout}
