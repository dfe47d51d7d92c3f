"""A study on several lanes at once.

GPUs differ, so each lane measures a baseline of its own and compares only with that. The lanes share out the
settings. Then the lane with the best leader prunes and confirms it, alone.
"""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, cast

from msgspec.structs import replace

from perwatt.knobs.families import restart_key
from perwatt.records.errors import Crashed, NodeLost, OutOfTime
from perwatt.records.listener import Listener
from perwatt.records.note import Note, with_notes
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings, settings_key
from perwatt.records.study import Study
from perwatt.records.tune_result import TuneResult
from perwatt.results.journal import Began, Crash, Ended, Journal, Look
from perwatt.rigs.protocol import Rig
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.search.next_trial import try_out
from perwatt.tune.tuner import Tuner

RIVALS = 2  # So many other lanes' leaders are measured on the final lane before it picks one.


def tuner_for(study: Study, rigs: Mapping[str, Rig], folder: Path) -> "Tuner | SideBySide":
    return Tuner(study, rigs[""], folder) if "" in rigs else SideBySide(study, rigs, folder)


class SideBySide:
    def __init__(self, study: Study, rigs: Mapping[str, Rig], folder: Path) -> None:
        earlier = {path.name: Journal(folder, path.name).all(Began) for path in (folder / "journal").glob("*/")}
        absent = {name: cast(Rig, _Absent(began[0].facts)) for name, began in earlier.items() if began}
        self._lanes = {name: Tuner(study, rig, folder, name) for name, rig in {**absent, **rigs}.items()}
        self._live = list(rigs)
        self._trying: dict[str, Settings] = {}
        self._choosing = threading.Lock()
        self._stopping = False
        first = self._lanes[self._live[0]]
        self.runner, self.outlook = first.runner, first.outlook
        self.notes = [
            *first.notes,
            Note("lanes", "detail", f"Trials run side by side on {len(rigs)} lanes: {', '.join(rigs)}."),
        ]
        spent_s = max(tuner.runner.spent_s for tuner in self._lanes.values())
        agreed = max((tuner.agreed for tuner in self._lanes.values()), key=len)
        for tuner in self._lanes.values():
            tuner.agreed = agreed
            tuner.runner.catch_up(spent_s)
            tuner.runner.lanes = len(rigs)

    def run(self, listener: Listener | None = None) -> TuneResult:
        for tuner in self._lanes.values():
            tuner.runner.listener = listener or Listener()
        budget_s = self.runner.study.budget_s
        ended = [name for name, t in self._lanes.items() for e in t.runner.journal.all(Ended) if e.budget_s >= budget_s]
        final = ended[0] if ended else self._work()
        result = self._result(final)
        return self._lanes[final].write(result)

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
            self._lanes[final].runner.note(Ended(budget_s=self.runner.study.budget_s))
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
                    try_out(tuner.runner, settings)
            # An idle engine may still poll, and confirmation runs alone.
            getattr(tuner.runner.rig, "rest", lambda: None)()
        except (NodeLost, Crashed) as lost:  # Only a baseline's crash comes this far.
            self._drop(name, lost)
        finally:
            self._trying.pop(name, None)

    def _take(self, name: str) -> dict[str, Any] | None:
        tuner = self._lanes[name]
        with self._choosing:
            tuner.runner.elsewhere = self._taken_from(name)
            settings = tuner.next_trial()
            self._trying[name] = settings or {}
            return settings

    def _taken_from(self, own: str) -> Callable[[Settings], bool]:
        """Whether another lane has these settings. A start costs minutes, so all that can share one stay together."""
        keys: set[str] = set()
        starts: set[str] = set()
        for name in self._lanes.keys() - {own}:
            events = self._lanes[name].runner.journal.attempts()
            taken = [event.settings for event in events] + [self._trying.get(name, {})]
            dead = [event.settings for event in events if isinstance(event, Crash) and not event.started]
            keys.update(map(settings_key, taken))
            starts.update(map(restart_key, taken if name in self._live else dead))
        starts.discard(restart_key({}))  # Every lane has the baseline's engine.
        return lambda settings: settings_key(settings) in keys or restart_key(settings) in starts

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
        self.runner.listener.say(self.notes[-1].text)

    def _leaders(self) -> list[tuple[str, dict[str, Any]]]:
        """Each lane's leader, the best first, by its gain over that lane's own baseline."""
        found = []
        for name, tuner in self._lanes.items():
            if tuner.runner.runs and (leader := (surrogate := Surrogate(tuner.runner, tuner.space)).leader()):
                found.append((surrogate.gain_of(leader)[0], name, leader))
        return [(name, leader) for _, name, leader in sorted(found, key=lambda lead: -lead[0])]

    def _final_lane(self) -> str:
        """A proof that was begun goes on where it is: its pairs are from those GPUs."""
        won = [name for name, tuner in self._lanes.items() if tuner.runner.winner]
        begun = [name for name in self._live if self._lanes[name].runner.journal.all(Look)]
        leading = [name for name, _ in self._leaders() if name in self._live]
        return [*won, *begun, *leading, *sorted(self._live, key=lambda name: not self._lanes[name].runner.runs)][0]

    def _finish(self, name: str) -> None:
        if name not in self._live:
            return
        tuner = self._lanes[name]
        tuner.runner.lanes, tuner.runner.elsewhere = 1, self._taken_from(name)
        tuner.begin()
        rivals = [leader for other, leader in self._leaders() if other != name]
        while True:
            for settings in rivals[:RIVALS]:
                if settings not in [event.settings for event in tuner.runner.journal.attempts()]:
                    try_out(tuner.runner, settings)
            tuner.finish()
            if tuner.runner.winner or not (rivals := rivals[RIVALS:]):
                return

    def _result(self, final: str) -> TuneResult:
        others = {name: tuner.result() for name, tuner in self._lanes.items() if name != final and tuner.runner.runs}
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
