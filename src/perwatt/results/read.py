"""Reading a result folder."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from perwatt.host.files import read_json
from perwatt.records.bench_result import FORMAT, BenchResult
from perwatt.records.errors import InputError, PerwattError
from perwatt.records.govern_result import GovernResult
from perwatt.records.run import Run
from perwatt.records.settings import Settings
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.records.sweep_result import SweepResult
from perwatt.records.tune_result import Trial, TuneResult
from perwatt.results import migrate
from perwatt.results.runs import is_file_inside, run_if_kept

RECIPE_FILES = ("README.md", "changes.diff", "serve.sh", "gpu.sh", "router.yaml", "contract.md")
MAX_SUGGESTED_FOLDERS = 3

Result = BenchResult | TuneResult | SweepResult
KINDS: dict[str, type[Result]] = {"bench": BenchResult, "tune": TuneResult, "sweep": SweepResult}


class Saved(Struct, frozen=True):
    folder: Path
    result: Result
    study: Study | None

    @property
    def summary(self) -> Summary | None:
        """For a tune this is the best trial's summary, and for a sweep that of the busiest point that it sustained."""
        if isinstance(self.result, SweepResult):
            return self.result.fullest.summary
        return self.result.best.summary if isinstance(self.result, TuneResult) else self.result

    @property
    def settings(self) -> Settings:
        return self.result.best.settings if isinstance(self.result, TuneResult) else self.result.settings


def read_folder(path: Path) -> Saved:
    """`path` is the folder, or its `result.json` or `report.html`."""
    try:
        folder = path.parent if path.name in ("result.json", "report.html") and path.is_file() else path
        if not (folder / "result.json").is_file():
            raise _no_result(folder)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    study = None
    with suppress(InputError):  # the result can be shown without it
        study = read_json(folder / "study.json", Study)
    path = folder / "result.json"
    return Saved(folder, result_in(read_json(path, object), str(path), folder), study)


def governed_in(path: Path) -> GovernResult | None:
    """The result so far of `perwatt govern`, if this is its folder or a file in it."""
    file = (path.parent if path.name in ("result.json", "report.html") else path) / "result.json"
    try:
        is_governed = read_json(file, dict[str, Any]).get("kind") == "govern"
    except InputError:  # `read_folder` says what is wrong.
        return None
    return read_json(file, GovernResult) if is_governed else None


def result_in(document: Any, name: str, folder: Path | None = None) -> Result:
    """The result in the decoded JSON of any release. `name` says where it came from, for errors."""
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise InputError(f"{name} was not written by `perwatt bench`, `tune` or `sweep`.")
    if document["format"] != FORMAT:
        raise InputError(f"{name} is in format {document['format']}, and this perwatt reads {FORMAT}. Upgrade it.")
    document = migrate.result(document)
    if (kind := str(document["kind"])) not in KINDS:
        raise InputError(f'{name} is of the kind "{kind}", and not a result of `perwatt bench`, `tune` or `sweep`.')
    try:
        result = msgspec.convert(document, KINDS[kind])
    except msgspec.ValidationError as error:
        raise InputError(f"{name} is not a whole result of `perwatt bench`, `tune` or `sweep`: {error}.") from None
    if folder and isinstance(result, BenchResult) and result.run is None:
        return replace(result, run=migrate.bench_run_file(folder, result, run_if_kept))
    return result


def shown_run(saved: Saved, trial: Trial | None = None) -> Run | None:
    """The raw run behind a result's figures. For a tune it is the latest run of `trial`, or else of the best trial."""
    result = saved.result
    if isinstance(result, TuneResult):
        return run_if_kept(saved.folder, next(reversed((trial or result.best).runs), None))
    return run_if_kept(saved.folder, result.fullest.run if isinstance(result, SweepResult) else result.run)


def recipe_files(folder: Path) -> dict[str, str]:
    """The text of each recipe file that the HTML report shows, by name."""
    paths = (folder / "recipe" / name for name in RECIPE_FILES)
    return {path.name: path.read_text(errors="replace") for path in paths if is_file_inside(folder, path)}


def _no_result(folder: Path) -> PerwattError:
    if not folder.exists():
        return InputError(f"{folder}: No such folder.")
    if not folder.is_dir():
        return InputError(f"{folder} is a file. Give the folder that `perwatt bench`, `tune` or `sweep` wrote.")
    if (folder / "study.json").exists():
        return PerwattError(
            f"{folder} has no result yet: its study is still running, or was stopped. "
            f"The same `perwatt tune` or `sweep` command with --out {folder} resumes it."
        )
    inner = sorted(str(path.parent) for path in folder.glob("*/result.json"))[-MAX_SUGGESTED_FOLDERS:]
    hint = f" Did you mean one inside it, such as {' or '.join(inner)}?" if inner else ""
    return InputError(f"{folder} is not a result folder: it has no result.json.{hint}")
