"""Reading a result folder."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from perwatt.analysis.summary import summarize
from perwatt.host.files import read_json
from perwatt.records.bench_result import FORMAT, BenchResult
from perwatt.records.errors import InputError, PerwattError
from perwatt.records.run import Run
from perwatt.records.settings import Settings
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.records.sweep_result import SweepResult
from perwatt.records.tune_result import Trial, TuneResult

RECIPE_FILES = ("README.md", "changes.diff", "serve.sh", "gpu.sh", "router.yaml", "contract.md")  # for the page
MOST_NAMED = 3


Result = BenchResult | TuneResult | SweepResult


class Saved(Struct, frozen=True):
    folder: Path
    result: Result
    study: Study | None

    @property
    def summary(self) -> Summary | None:
        """Of a tune, the recipe's, or the baseline's where that stands. Of a sweep, that at its capacity."""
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
    return Saved(folder, result_in(read_json(path, object), str(path)), study)


def result_in(document: Any, name: str) -> Result:
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise InputError(f"{name} was not written by `perwatt bench`, `tune` or `sweep`.")
    if document["format"] != FORMAT:
        raise InputError(f"{name} is in format {document['format']}, and this perwatt reads {FORMAT}. Upgrade it.")
    kind: type[Result] = SweepResult if "points" in document else TuneResult if "verdict" in document else BenchResult
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{name} is not a whole result of `perwatt bench`, `tune` or `sweep`: {error}.") from None


def shown_run(saved: Saved, trial: Trial | None = None) -> Run | None:
    """The run that the timelines draw: the trial's latest, or the one behind a bench's figures."""
    if isinstance(saved.result, TuneResult):
        names = (trial or saved.result.best).runs
        return read_run(saved.folder, saved.folder / names[-1]) if names else None
    if isinstance(saved.result, SweepResult):
        return read_run(saved.folder, saved.folder / saved.result.fullest.run)
    paths = sorted((saved.folder / "runs").glob("*.json.gz"), reverse=True)
    for run in filter(None, (read_run(saved.folder, path) for path in paths)):
        if len(paths) == 1 or summarize(run).ttft_s == saved.result.ttft_s:
            return run
    return None


def recipe_files(folder: Path) -> dict[str, str]:
    paths = (folder / "recipe" / name for name in RECIPE_FILES)
    return {path.name: path.read_text(errors="replace") for path in paths if _inside(folder, path)}


def _inside(folder: Path, path: Path) -> bool:
    """A folder from elsewhere must not get this machine's files into a page that is then passed on."""
    return path.is_file() and path.resolve().is_relative_to(folder.resolve())


def read_run(folder: Path, path: Path) -> Run | None:
    with suppress(InputError, OSError, ValueError):  # people delete the raw runs to save space
        return read_json(path, Run) if _inside(folder, path) else None
    return None


def _no_result(folder: Path) -> PerwattError:
    if not folder.exists():
        return InputError(f"{folder}: No such folder.")
    if not folder.is_dir():
        return InputError(f"{folder} is a file. Give the folder that `perwatt bench`, `tune` or `sweep` wrote.")
    if (folder / "study.json").exists():
        return PerwattError(
            f"{folder} has no result yet: its study is still running, or was stopped. "
            f"The same `perwatt tune` command with --out {folder} resumes a tune."
        )
    inner = sorted(str(path.parent) for path in folder.glob("*/result.json"))[-MOST_NAMED:]
    hint = f" Did you mean one inside it, such as {' or '.join(inner)}?" if inner else ""
    return InputError(f"{folder} is not a result folder: it has no result.json.{hint}")
