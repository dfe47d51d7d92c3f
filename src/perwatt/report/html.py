"""`report.html`: one file that opens offline."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from perwatt.host.files import write_file
from perwatt.records.settings import format_settings, format_value
from perwatt.records.sweep_result import SweepResult
from perwatt.records.tune_result import TuneResult
from perwatt.records.units import format_seconds
from perwatt.report import charts, sweep, tables
from perwatt.report.compare import Comparison, target_of
from perwatt.report.day import levels_table
from perwatt.report.headline import LEADING_NOTE, headlines, standing_findings
from perwatt.report.timelines import timelines
from perwatt.results.read import Saved, read_folder, recipe_files, shown_run
from perwatt.wording import phrases

PAGE = files("perwatt.report") / "page"


def write_report(folder: Path) -> None:
    write_file(folder / "report.html", result_page(read_folder(folder)))


def result_page(saved: Saved) -> str:
    result = saved.result
    if isinstance(result, SweepResult):
        return sweep_page({"": saved}, result.notes)
    shared: dict[str, Any] = {"result": result, "target": target_of(saved), "simulated": phrases.simulated_line(result)}
    shared |= {"study": _study_text(saved), "findings": result.findings}
    if isinstance(result, TuneResult):
        return render("tune.html", **shared | _tune_parts(saved, result))
    run = shown_run(saved)
    return render(
        "bench.html",
        **shared,
        tiles=tables.tiles(None, result, result.goal),
        figures=list(tables.measurement(result)),
        timeline=timelines({"": run}) if run else None,
    )


def sweep_page(named: Mapping[str, Saved], notes: Sequence[str]) -> str:
    """Of one sweep, whose name is empty, or of two."""
    results = {name: saved.result for name, saved in named.items() if isinstance(saved.result, SweepResult)}
    sides = [
        {"name": name, "target": target_of(named[name]), "settings": result.settings}
        | {"capacity": sweep.capacity_line(result), "lines": sweep.answer_lines(result)}
        for name, result in results.items()
    ]
    return render(
        "sweep.html",
        sides=sides,
        simulated=next(filter(None, map(phrases.simulated_line, results.values())), None),
        tiles=[],
        curves=list(sweep.curves(results)),
        figures=[replace(sweep.points_table(result), title=name) for name, result in results.items()],
        findings=results[""].findings if "" in results else [],
        notes=notes,
        study=_study_text(named[""]) if "" in named else None,
    )


def comparison_page(comparison: Comparison, first: Saved, second: Saved) -> str:
    a, b = comparison.a, comparison.b
    runs = {name: run for name, saved in (("A", first), ("B", second)) if (run := shown_run(saved))}
    return render(
        "compare.html",
        comparison=comparison,
        simulated="Figures of a simulated side are estimates." if comparison.simulated else None,
        tiles=tables.tiles(a.summary, b.summary, b.goal),
        figures=list(tables.before_and_after(a.summary, b.summary, ("A", "B"), b.goal)),
        timeline=timelines(runs) if len(runs) == 2 else None,
    )


def _tune_parts(saved: Saved, result: TuneResult) -> dict[str, Any]:
    improved = result.verdict == "improved"
    sides = {"baseline": result.baseline} | ({"recipe": result.best} if improved else {})
    runs = {name: run for name, trial in sides.items() if (run := shown_run(saved, trial))}
    return {
        "headlines": headlines(result),
        "tiles": []
        if improved or not result.baseline.summary
        else tables.tiles(None, result.baseline.summary, result.goal),
        "findings": standing_findings(result),
        "leading_note": LEADING_NOTE,
        "figures": list(tables.of_tune(result)),
        "levels": [levels_table(result)] if result.levels else [],
        "day": charts.day(result),
        "frontiers": list(charts.frontiers(result, saved.study)),
        "interactions": [(found.text, charts.interaction(found, result.goal)) for found in result.interactions],
        "trials": tables.ranked(result.trials, result.baseline, result.goal),
        "timeline": timelines(runs) if len(runs) == len(sides) else None,
        "recipe": recipe_files(saved.folder),
    }


def _study_text(saved: Saved) -> str | None:
    return msgspec.json.format(msgspec.json.encode(saved.study)).decode() if saved.study else None


def render(template: str, **values: Any) -> str:
    import jinja2
    from markupsafe import Markup

    def shown(value: Any) -> Any:
        return phrases.printable(value) if type(value) is str else value

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("perwatt.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["chart_json"] = lambda chart: msgspec.json.encode(chart).decode()  # NaN becomes null: a gap
    pages.filters["typeset"] = lambda text: re.sub(r"(?<=\d) (?=m?s\b|kWh)", "\xa0", text).replace("->", "→")
    pages.globals |= {"phrases": phrases, "format_settings": format_settings, "format_value": format_value}
    pages.globals["format_seconds"] = format_seconds
    sources = (files("plotly") / "package_data" / "plotly.min.js", PAGE / "draw.js")
    scripts = [source.read_text(encoding="utf-8") for source in sources]
    # The browser runs these two scripts and no other, and fetches nothing, whatever the result's text holds.
    hashes = [f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" for script in scripts]
    policy = f"default-src 'none'; script-src {' '.join(hashes)}; style-src 'unsafe-inline'; img-src data: blob:"
    return pages.get_template(template).render(values, scripts=map(Markup, scripts), policy=policy)
