from pathlib import Path
from typing import Annotated

import typer

from perwatt.cli.options import Json, print_json
from perwatt.records.errors import InputError
from perwatt.records.tune_result import TuneResult
from perwatt.system.files import write_file


def report(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="What `bench` or `tune` wrote.")],
    other: Annotated[Path | None, typer.Argument(metavar="[FOLDER]", help="A second one to compare with it.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the page to this .html file.")] = None,
    as_json: Json = False,
) -> None:
    """Show one result, or compare two."""
    from perwatt.report import terminal
    from perwatt.report.compare import compare
    from perwatt.report.folder import read_folder
    from perwatt.report.html import comparison_page, result_page

    if html and html.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html {html}: give a file name that ends in .html.")
    first, second = read_folder(folder), read_folder(other) if other else None
    comparison = compare(first, second) if second else None
    if html:
        write_file(html, comparison_page(comparison, first, second) if comparison and second else result_page(first))
        terminal.say(f"Wrote {html}", stderr=True)
    if as_json:
        print_json(comparison or first.result)
    elif comparison:
        terminal.show_comparison(comparison)
    elif isinstance(first.result, TuneResult):
        terminal.show_tune(first.result, first.folder)
    else:
        terminal.show_bench(first.result, first.folder)
