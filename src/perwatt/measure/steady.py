"""One run that can be trusted: it is repeated after an outage, and for longer where it did not settle."""

from collections.abc import Callable

from perwatt.analysis.capacity import falls_short
from perwatt.analysis.settling import GROWTH, GROWTH_AT_CAPACITY, MAX_REPEATS, longer_timing
from perwatt.records.errors import Outage
from perwatt.records.listener import Listener
from perwatt.records.load import Load, Timing
from perwatt.records.run import Run
from perwatt.records.study import Study
from perwatt.rigs.protocol import Rig
from perwatt.wording.runs import repeating_for_longer


def run_despite_outages(rig: Rig, load: Load, listener: Listener) -> Run:
    while True:
        try:
            return rig.run(load, listener.watch)
        except Outage:
            continue  # The rig has waited for the server to come back, and gives up by itself if it does not.


def settled_run(
    study: Study,
    rig: Rig,
    load_for: Callable[[Timing | None], Load],
    listener: Listener,
    *,
    counts_waits: bool = True,
    seeks_capacity: bool = False,
) -> Run:
    """`load_for(None)` is the first load to try."""
    max_growth = GROWTH_AT_CAPACITY if seeks_capacity else GROWTH
    run = run_despite_outages(rig, load_for(None), listener)
    for _ in range(MAX_REPEATS):
        timing = longer_timing(study, [run], counts_waits=counts_waits, max_growth=max_growth)
        if timing is None or not run.load.duration_s or (seeks_capacity and falls_short(run)):
            break
        listener.say(repeating_for_longer(timing))
        run = run_despite_outages(rig, load_for(timing), listener)
    return run
