"""The journal of a study: one small file for each event. Every decision follows from it, so a study can resume."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from perwatt.analysis.garbled import Garbled
from perwatt.analysis.output_checks import OutputSample
from perwatt.host.files import read_json, write_json
from perwatt.records.day import Day
from perwatt.records.errors import InputError
from perwatt.records.fidelity import Fidelity
from perwatt.records.load import Timing
from perwatt.records.plan import Plan
from perwatt.records.reasons import Cut, Reason
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import Run
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Gain
from perwatt.results import migrate
from perwatt.results.runs import read_run

Stage = Literal["baseline", "search", "prune", "confirm", "explain"]
Outcome = Literal["improved", "unsure", "near-limit", "no-gain", "over-limit", "faulty"]


class Event(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    spent_s: float = 0.0  # of the budget, by the end of this event and over all resumes


class Began(Event, frozen=True, kw_only=True):
    goal: str
    plan: Plan
    facts: RigFacts
    day: Day | None = None
    paced: bool = False  # The load was prepared for a pace to be tried.
    timing: Timing | None = None  # where the runs are longer than the study says


class LevelRun(Struct, frozen=True):
    file: str
    summary: Summary


class Measured(Event, frozen=True, kw_only=True):
    settings: dict[str, Any]
    key: str  # of the settings
    stage: Stage
    seed: int
    start: int  # Runs with the same number shared one start of the engine.
    start_s: float | None  # None where the engine was already up
    run_s: float
    file: str
    summary: Summary  # with levels, as `day.py` merges them
    levels: dict[str, LevelRun] = {}
    bounds: dict[str, tuple[float, float]]  # of the latencies that have a limit
    lost: dict[str, int]  # per class: the requests that failed or hung
    garbled: Garbled = Garbled()
    cut: str | Cut | None = None  # why the run was ended early
    at_least: dict[str, float] = {}  # of a run that was cut: latencies that the waiting requests had already reached
    idle_cap: bool = False  # its power limit never held a GPU back
    idle_pace: bool = False  # its streams ran well ahead of their pace
    needs_duration_s: float | None = None  # where the run was too short to reach a steady state
    against: dict[str, Any] | None = None  # in confirmation, on both sides of a pair: the recipe


class Crash(Event, frozen=True, kw_only=True):
    started: bool  # The engine came up, and died later.
    settings: dict[str, Any]
    reason: str


class Gated(Event, frozen=True, kw_only=True):
    settings: dict[str, Any]  # only those that can change the text
    sample: OutputSample
    fidelity: Fidelity | None = None  # None for the baseline, and where the engine gave no logprobs


class InterimTest(Event, frozen=True, kw_only=True, tag="Look"):
    """The plan, written before its runs, to test a recipe once it has this many pairs."""

    settings: dict[str, Any]
    pairs: int
    tail: float
    paired: bool


class Judged(Event, frozen=True, kw_only=True):
    """The outcome of an interim test. After `unsure` and `near-limit` there may be another."""

    settings: dict[str, Any]
    outcome: Outcome
    reason: Reason
    pairs: int
    budget_s: float
    gain: Gain | None = None
    effect: float = 0.0  # the mean and the deviation of the pairs' differences in the score that was tested
    pair_sd: float = 0.0


class Probed(Event, frozen=True, kw_only=True):
    """A run above the study's load."""

    settings: dict[str, Any]
    rate_per_s: float
    held: bool


class Skipped(Event, frozen=True, kw_only=True, tag="Spared"):
    """The search stopped with these knobs untried, since the simulator sees no gain in them."""

    knobs: list[str]


class Ended(Event, frozen=True, kw_only=True):
    budget_s: float


AnyEvent = Began | Measured | Crash | Gated | InterimTest | Judged | Probed | Skipped | Ended
E = TypeVar("E", bound=Event)


class Journal:
    def __init__(self, folder: Path, lane: str = "") -> None:
        """Nodes that search in parallel each write to a subfolder of their own, which is called a lane."""
        self.folder, self._events_folder, self._prefix = folder, folder / "journal" / lane, lane and f"{lane}-"
        paths = sorted(self._events_folder.glob("[0-9]*.json"))
        self.events: list[Event] = [_read_event(path) for path in paths]
        self._next = int(paths[-1].name.partition("-")[0]) + 1 if paths else 1

    @property
    def spent_s(self) -> float:
        return self.events[-1].spent_s if self.events else 0.0

    def all(self, event_type: type[E]) -> list[E]:
        return [event for event in self.events if type(event) is event_type]

    def attempts(self) -> list[Measured | Crash]:
        return [event for event in self.events if isinstance(event, Measured | Crash)]

    def last(self, event_type: type[E]) -> E | None:
        return next(reversed(self.all(event_type)), None)

    def add(self, event: Event) -> None:
        write_json(self._events_folder / f"{self._next:06}-{str(event.__struct_config__.tag).lower()}.json", event)
        self.events.append(event)
        self._next += 1

    def keep(self, run: Run, level: str = "") -> str:
        """Write the raw run. It counts once the event that names its file is added."""
        file = f"runs/{self._prefix}{len(self.all(Measured)) + 1:03}{level and f'-{level}'}.json.gz"
        write_json(self.folder / file, run)
        return file

    def run(self, file: str) -> Run:
        return read_run(self.folder / file)


def _read_event(path: Path) -> Event:
    try:
        event: Event = msgspec.convert(migrate.event(read_json(path, dict[str, Any])), AnyEvent, str_keys=True)
    except msgspec.ValidationError as error:
        raise InputError(f"Can't read {path}: {error}.") from None
    return event


def stored_facts(folder: Path) -> RigFacts:
    """The facts of the rig that a finished study ran on."""
    lanes = sorted(path.name for path in (folder / "journal").glob("*") if path.is_dir())
    for began in (began for lane in ("", *lanes) for began in Journal(folder, lane).all(Began)):
        return began.facts
    raise InputError(f"{folder} has lost its journal, which says what the study ran on.")
