"""A study on several lanes at once.

GPUs differ, so each lane measures a baseline of its own and compares only with that. The lanes share out the
settings. Then the lane with the best leader prunes and confirms it, alone.
"""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, cast

from msgspec.structs import replace

from perwatt.knobs.families import restart_key
from perwatt.records.errors import Crashed, NodeLost, OutOfTime
from perwatt.records.listener import Listener
from perwatt.records.note import Note, with_notes
from perwatt.records.plan import Plan
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings, settings_key
from perwatt.records.study import Study
from perwatt.records.tune_result import TuneResult
from perwatt.results.journal import Began, Crash, InterimTest, Journal
from perwatt.rigs.protocol import Rig
from perwatt.tune.history import History
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.runner import Lane
from perwatt.tune.search.state import OtherLanes
from perwatt.tune.tuner import Tuner

RIVALS = 2  # This many leaders of other lanes are measured on the final lane before it picks one.


def tuner_for(study: Study, rigs: Mapping[str, Rig], folder: Path) -> "Tuner | SideBySide":
    return Tuner(study, rigs[""], folder) if "" in rigs else SideBySide(study, rigs, folder)


class SideBySide:
    def __init__(self, study: Study, rigs: Mapping[str, Rig], folder: Path) -> None:
        journals = {path.name: Journal(folder, path.name) for path in (folder / "journal").glob("*/")}
        earlier = {name: began for name, journal in journals.items() if (began := journal.last(Began))}
        absent = {name: cast(Rig, _Absent(began.facts)) for name, began in earlier.items()}
        spent_s = max((journal.spent_s for journal in journals.values()), default=0.0)
        self._plans = [began.plan for began in earlier.values()]
        self._lanes = {
            name: Tuner(study, rig, folder, Lane(name, spent_s, self._agree_on_plan))
            for name, rig in {**absent, **rigs}.items()
        }
        self._live = list(rigs)
        self._trying: dict[str, Settings] = {}
        self._choosing = threading.Lock()
        self._stopping = False
        self._listener = Listener()
        self._first = self._lanes[self._live[0]]
        lanes = Note("lanes", "detail", f"Trials run side by side on {len(rigs)} lanes: {', '.join(rigs)}.")
        self.notes = [*self._first.notes, lanes]

    @property
    def history(self) -> History:
        return self._first.history

    def outlook(self) -> list[str]:
        return self._first.outlook(OtherLanes(searching=len(self._live) - 1))

    def run(self, listener: Listener | None = None) -> TuneResult:
        self._listener = listener or Listener()
        for tuner in self._lanes.values():
            tuner.report_to(self._listener)
        final = next((name for name, tuner in self._lanes.items() if tuner.has_ended), None) or self._work()
        return self._lanes[final].write(self._result(final))

    def _agree_on_plan(self, plan: Plan) -> Plan:
        """The first lane to measure its baseline sets the plan, so that all lanes try the same values."""
        self._plans.append(plan)
        return self._plans[0]

    def _work(self) -> str:
        while True:
            before = len(self._live)
            self._search()
            if len(self._live) < before:
                continue  # The others may have finished before the lost lane's trial was free again.
            final = self._final_lane()
            try:
                with suppress(OutOfTime):
                    self._finish(final)
            except NodeLost as lost:
                self._drop(final, lost)
                continue
            self._lanes[final].end()
            return final

    def _search(self) -> None:
        pool = ThreadPoolExecutor(len(self._live))
        try:
            done, _ = wait([pool.submit(self._search_on, name) for name in self._live[:]], return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
        except BaseException:
            self._stopping = True  # Closing the rigs then ends the trials that are under way.
            raise
        finally:
            pool.shutdown(wait=False)

    def _search_on(self, name: str) -> None:
        tuner = self._lanes[name]
        try:
            with suppress(OutOfTime):
                tuner.begin()
                while not self._stopping and (settings := self._take(name)) is not None:
                    tuner.try_out(settings)
            # An idle engine may still use a core, which would disturb the proof on another lane.
            tuner.rest()
        except (NodeLost, Crashed) as lost:  # Only a baseline's crash comes this far.
            self._drop(name, lost)
        finally:
            self._trying.pop(name, None)

    def _take(self, name: str) -> dict[str, Any] | None:
        with self._choosing:
            settings = self._lanes[name].next_trial(self._other_lanes(name, searching=len(self._live) - 1))
            self._trying[name] = settings or {}
            return settings

    def _other_lanes(self, own: str, searching: int) -> OtherLanes:
        keys: set[str] = set()
        starts: set[str] = set()
        for name in self._lanes.keys() - {own}:
            history = self._lanes[name].history
            taken = [*history.attempted, self._trying.get(name, {})]
            failed_starts = [crash.settings for crash in history.all(Crash) if not crash.started]
            keys.update(map(settings_key, taken))
            starts.update(map(restart_key, taken if name in self._live else failed_starts))
        starts.discard(restart_key({}))  # Every lane has the baseline's engine.
        return OtherLanes(searching, frozenset(keys), frozenset(starts))

    def _drop(self, name: str, why: Exception) -> None:
        with self._choosing:
            if self._stopping:
                return
            if self._live == [name]:
                raise why
            self._live.remove(name)
        self.notes.append(
            Note("lane-lost", "warning", f"The lane {name} was given up, and the others took over. {why}")
        )
        self._listener.say(self.notes[-1].text)

    def _leaders(self) -> list[tuple[str, dict[str, Any]]]:
        """Each lane's leader, the best first, by its gain over that lane's own baseline."""
        found = []
        for name, tuner in self._lanes.items():
            if tuner.history.runs and (leader := (surrogate := Surrogate(tuner.history)).leader()):
                found.append((surrogate.gain_of(leader)[0], name, leader))
        return [(name, leader) for _, name, leader in sorted(found, key=lambda lead: -lead[0])]

    def _final_lane(self) -> str:
        """A proof that was begun goes on where it is: its pairs are from those GPUs."""
        won = [name for name, tuner in self._lanes.items() if tuner.history.winner]
        begun = [name for name in self._live if self._lanes[name].history.all(InterimTest)]
        leading = [name for name, _ in self._leaders() if name in self._live]
        return [*won, *begun, *leading, *sorted(self._live, key=lambda name: not self._lanes[name].history.runs)][0]

    def _finish(self, name: str) -> None:
        if name not in self._live:
            return
        tuner = self._lanes[name]
        tuner.begin()
        rivals = [leader for other, leader in self._leaders() if other != name]
        while True:
            for settings in rivals[:RIVALS]:
                if settings not in tuner.history.attempted:
                    tuner.try_out(settings)
            tuner.finish(self._other_lanes(name, searching=0))
            if tuner.history.winner or not (rivals := rivals[RIVALS:]):
                return

    def _result(self, final: str) -> TuneResult:
        others = {name: tuner.result() for name, tuner in self._lanes.items() if name != final and tuner.history.runs}
        theirs = [replace(trial, node=name) for name, result in others.items() for trial in result.trials]
        result = self._lanes[final].result({settings_key(trial.settings): trial for trial in theirs})
        own = [replace(trial, node=final) for trial in result.trials if trial.node is None]
        knobs = {verdict.knob: verdict for each in [*others.values(), result] for verdict in each.knobs}
        return replace(
            with_notes(result, [*result.note_details, *self.notes]),
            baseline=replace(result.baseline, node=final),
            best=replace(result.best, node=final),
            trials=[*own, *theirs],
            knobs=sorted(knobs.values(), key=lambda verdict: not verdict.kept),
        )


class _Absent:
    """The rig of a lane that has runs from before a resume, and whose node is not in the cluster now."""

    def __init__(self, facts: RigFacts) -> None:
        self.facts, self.now_s = facts, time.monotonic

    def set_deadline(self, at_s: float | None) -> None:
        """Nothing runs here."""

    def apply(self, settings: Settings, *, fresh_start: bool = False, live_pace: bool = False) -> NoReturn:
        raise NodeLost("Its node is not in the cluster.")
