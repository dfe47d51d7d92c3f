"""The rig that a study asks for."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from perwatt.engines.leftovers import end_leftovers
from perwatt.gpu.restore import Restored, restore_cards
from perwatt.records.goal import resolve_goal
from perwatt.records.study import Study
from perwatt.rigs.protocol import Rig
from perwatt.workload.check import check_load


def restore_machine() -> Restored:
    """Undo all that killed runs left behind."""
    result = restore_cards()
    for gone, sentence in end_leftovers():
        (result.done if gone else result.failed).append(sentence)
    return result


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


@contextmanager
def open_rig(study: Study, folder: Path, *, tuning: bool, say: Callable[[str], None] = _to_stderr) -> Iterator[Rig]:
    """Whatever is wrong with the study is refused here. The first `apply` refuses a machine at other work."""
    for note in check_load(study.load):
        say(note)
    with closing(_rig_for(study, folder, tuning, say)) as rig:
        for knob, values in study.knobs.items():
            rig.check(knob, values)
        resolve_goal(study, rig.facts.measures_energy)
        yield rig


def _rig_for(study: Study, folder: Path, tuning: bool, say: Callable[[str], None]) -> Rig:
    if study.engine.simulate:
        from perwatt.rigs.simulated import SimulatedRig

        return SimulatedRig(study)

    from perwatt.rigs.local import LocalRig

    restored = restore_machine()
    for sentence in [*restored.done, *restored.failed]:
        say(sentence)
    return LocalRig(study, folder, tuning=tuning, say=say)
