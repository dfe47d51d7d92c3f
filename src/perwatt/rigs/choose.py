"""The rigs that a study asks for."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from perwatt.deploy.read.find import definition_at, notes_for_trials
from perwatt.engines.command import command_of
from perwatt.knobs.families import PACE
from perwatt.records.errors import InputError
from perwatt.records.study import Study
from perwatt.rigs.protocol import Rig, Say
from perwatt.study.goal import resolve_goal
from perwatt.workload.check import check_load
from perwatt.workload.levels import long_traces


@contextmanager
def open_rig(study: Study, folder: Path, *, tuning: bool, say: Say) -> Iterator[Rig]:
    with _checked_rigs(study, folder, tuning, say, most=1) as rigs:
        yield next(iter(rigs.values()))


@contextmanager
def open_rigs(study: Study, folder: Path, *, tuning: bool, say: Say) -> Iterator[dict[str, Rig]]:
    """For a search: one rig with no name, or a named one for each trial that a Ray cluster can run at once."""
    # Per-request paces could measure this knob on a running server, but no recipe could deploy it.
    if study.engine.url and (knob := next(filter(PACE.owns, study.knobs), None)):
        raise InputError(f"{knob} is in the server's command. Tune client.CLASS.pace, or give the command after `--`.")
    with _checked_rigs(study, folder, tuning, say, most=None) as rigs:
        yield rigs


@contextmanager
def _checked_rigs(study: Study, folder: Path, tuning: bool, say: Say, most: int | None) -> Iterator[dict[str, Rig]]:
    """Refuses an invalid study. A machine that is busy with other work is refused later, by the first `apply`."""
    for note in check_load(study.load, in_levels=tuning and bool(long_traces(study.load))):
        say(note)
    if (target := study.engine).file:
        found, replicas = definition_at(target.file, target.kind), target.replicas if target.simulate else 1
        for note in notes_for_trials(found, simulated=bool(target.simulate), replicas=replicas or 1):
            say(note)
    with ExitStack() as stack:
        rigs = _rigs_for(study, folder, tuning, say, most, stack)
        for rig in rigs.values():
            for knob, values in study.knobs.items():
                rig.check(knob, values)
            resolve_goal(study, rig.facts.measures_energy)
        yield rigs


def _rigs_for(study: Study, folder: Path, tuning: bool, say: Say, most: int | None, stack: ExitStack) -> dict[str, Rig]:
    if study.engine.simulate:
        from perwatt.rigs.simulated import SimulatedRig

        return {"": stack.enter_context(closing(SimulatedRig(study)))}

    from perwatt.rigs.local import LocalRig
    from perwatt.rigs.ray.cluster import connected
    from perwatt.rigs.ray.remote_rig import open_remote_rigs
    from perwatt.rigs.ray.span import SpanGpus
    from perwatt.rigs.restore import restore_machine

    restored, gpus = restore_machine(), None
    for sentence in [*restored.done, *restored.failed]:
        say(sentence)
    if study.ray:
        nodes = stack.enter_context(connected(study.ray))
        if study.engine.nodes > len(nodes):
            raise InputError(f"The engine is to span {study.engine.nodes} nodes, and the cluster has {len(nodes)}.")
        if not _spans_nodes(study):
            remote = stack.enter_context(open_remote_rigs(nodes, study, folder, tuning=tuning, say=say, most=most))
            return {rig.name: rig for rig in remote}
        gpus = stack.enter_context(closing(SpanGpus(nodes, study, say)))
    return {"": stack.enter_context(closing(LocalRig(study, folder, tuning=tuning, say=say, gpus=gpus)))}


def _spans_nodes(study: Study) -> bool:
    if study.engine.url or study.engine.nodes > 1:
        return True
    command = command_of(study.engine)
    return command is not None and command.flags.get("distributed-executor-backend") == "ray"
