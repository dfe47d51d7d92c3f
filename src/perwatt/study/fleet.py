"""How many of a deployment file's replicas a study runs: all of them if it is simulated, and else one."""

from collections.abc import Callable

from msgspec.structs import replace

from perwatt.engines.command import command_of
from perwatt.engines.spec import gpus_each
from perwatt.hardware.gpus import find_gpus
from perwatt.records.study import Study, Target
from perwatt.workload.scale import at_rate, rate_of


def with_replicas(study: Study, begun: Study | None, say: Callable[[str], None]) -> Study:
    """A study that has `begun` keeps its count, since its runs were made with it."""
    target = study.engine
    if not target.simulate and (count := target.replicas or 1) > 1:
        say(f"The study's load is that of {count} replicas, and a real trial runs one, so it gets 1/{count} of it.")
        workload = at_rate(study.load, rate / count).classes if (rate := rate_of(study.load)) else study.workload
        peak_rate = study.peak_rate and study.peak_rate / count
        return replace(study, engine=replace(target, replicas=1), workload=workload, peak_rate=peak_rate)
    if target.replicas or not (target.simulate and target.file):
        return study
    return replace(study, engine=replace(target, replicas=begun.engine.replicas if begun else _all_that_fit(target)))


def _all_that_fit(target: Target) -> int | None:
    """The file's replicas, unless a count of GPUs is given that does not hold them all."""
    from perwatt.deploy.read.find import definition_at

    count, command = definition_at(target.file or "", target.kind).replicas, command_of(target)
    if count == 1 or not command or target.nodes > 1:
        return None
    has_room = ":" not in (gpus := target.simulate or "") or find_gpus(gpus)[1] >= count * gpus_each(command.flags)
    return count if has_room else None
