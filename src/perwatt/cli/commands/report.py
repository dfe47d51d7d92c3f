from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from perwatt.cli.options import Json, Verbose, print_json
from perwatt.host.files import write_file
from perwatt.records.errors import InputError
from perwatt.records.sweep_result import SweepResult
from perwatt.records.tune_result import TuneResult


def report(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="What `bench`, `tune` or `sweep` wrote.")],
    other: Annotated[Path | None, typer.Argument(metavar="[FOLDER]", help="A second one to compare with it.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the page to this .html file.")] = None,
    verbose: Verbose = False,
    form: Annotated[
        str | None,
        typer.Option("--as", metavar="FORMAT", help="Print a tune's recipe for compose, kubernetes or systemd."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show one result, or compare two."""
    from perwatt.report import terminal
    from perwatt.report.compare import compare
    from perwatt.report.govern import govern_page, show_govern
    from perwatt.report.html import comparison_page, result_page, sweep_page
    from perwatt.report.sweep import compare_sweeps, show_sweep, show_sweeps
    from perwatt.report.tune_answer import show_tune
    from perwatt.results.read import governed_in, read_folder

    if form is not None:
        if other or html or as_json:
            raise InputError("--as prints one folder's recipe. Leave out the second folder, --html and --json.")
        return _print_as(form, folder)
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html {html}: give a file name that ends in .html.")
    if governed := governed_in(folder):
        if other:
            raise InputError("A governor's result is compared with its own holdout. Leave out the second folder.")
        _write(html, lambda: govern_page(governed))
        return print_json(governed) if as_json else show_govern(governed, folder)
    first, second = read_folder(folder), read_folder(other) if other else None
    if second and (sweeps := compare_sweeps(first, second)):
        _write(html, lambda: sweep_page({"A": first, "B": second}, sweeps.notes))
        return print_json(sweeps) if as_json else show_sweeps(sweeps, first, second)
    comparison = compare(first, second) if second else None
    _write(html, lambda: comparison_page(comparison, first, second) if comparison and second else result_page(first))
    if as_json:
        print_json(comparison or first.result)
    elif comparison:
        terminal.show_comparison(comparison)
    elif isinstance(first.result, TuneResult):
        show_tune(first.result, first.folder)
    elif isinstance(first.result, SweepResult):
        show_sweep(first.result, first.folder)
    else:
        terminal.show_bench(first.result, first.folder)
    return None


def _print_as(form: str, folder: Path) -> None:
    from perwatt import api
    from perwatt.report.terminal import say

    text, steps = api.deployment_file(folder, form)
    typer.echo(text, nl=False)
    for step in steps:
        say(step, stderr=True)


def _write(path: Path | None, page: Callable[[], str]) -> None:
    from perwatt.report.terminal import say

    if path:
        write_file(path, page())
        say(f"Wrote {path}", stderr=True)
