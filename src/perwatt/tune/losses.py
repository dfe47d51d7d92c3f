"""Lost requests have no latency and cost no energy, so a setting that loses them must not be judged by its metrics."""

from collections.abc import Sequence

from perwatt.records.reasons import Loss, Starved
from perwatt.results.journal import Measured

CHANCE_LOSS_SHARE = 0.001  # the share of requests that may be lost by chance: too few to move a p99
LOSS_MARGIN = 1.25  # Where the baseline loses some too, the count varies from run to run.
HUNG_RATIO = 4  # A request has hung once it is silent this many times as long as the slowest that finished.
STARVED_SHARE = 0.5  # A class is starved below this share of the lowest token rate that the tolerance allows.
ENOUGH_FINISHED = 10  # With fewer in the baseline, a class's rate is mostly chance.


def losses(runs: Sequence[Measured], baseline: Sequence[Measured], tolerance: float) -> Loss | Starved | None:
    """What these runs lose that the baseline's runs of the same requests do not."""
    for name in (name for name in baseline[0].lost if name in runs[0].lost):
        (lost, sent, ok, rate), (usually_lost, usually_sent, usually_ok, usual_rate) = (
            _totals(side, name) for side in (runs, baseline)
        )
        usual_share = usually_lost / max(1, usually_sent)
        if lost > sent * (usual_share * LOSS_MARGIN + CHANCE_LOSS_SHARE):
            return Loss(name, lost, sent, usual_share)
        if any(run.cut for run in runs):
            continue
        if usually_ok and not ok:
            return Starved(name, None)
        # A wait can't be seen to be longer than the window, so p95 may miss that one class is being starved.
        if ok + lost < sent and usually_ok >= ENOUGH_FINISHED and rate < STARVED_SHARE * (1 - tolerance) * usual_rate:
            return Starved(name, rate / usual_rate)
    return None


def _totals(runs: Sequence[Measured], name: str) -> tuple[int, int, int, float]:
    """The requests lost, sent and finished, and the output tokens a second."""
    runs = [run for run in runs if name in run.lost]  # Not every run is at every level.
    parts = [run.summary.classes[name] for run in runs]
    rate = sum(part.output_tokens for part in parts) / max(sum(part.duration_s for part in parts), 1e-9)
    sent, ok = sum(part.requests.sent for part in parts), sum(part.requests.ok for part in parts)
    return sum(run.lost[name] for run in runs), sent, ok, rate
