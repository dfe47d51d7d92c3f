"""A recipe's changes alone and together, under names that a reader knows."""

from collections.abc import Callable, Sequence

from perwatt.analysis.score import from_share
from perwatt.knobs.families import CLOCK, PACE_TPOT, PACE_UNSTREAMED
from perwatt.records.metric import Metric
from perwatt.records.settings import Settings, format_settings, without
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Interaction, Part, Trial
from perwatt.wording.phrases import change_share, goal_figure, in_words

NAMES = {
    "engine.speculative-config": "speculation",
    "engine.speculative-algorithm": "speculation",
    "engine.spec-type": "speculation",
    "engine.quantization": "{} weights",
    "engine.kv-cache-dtype": "an {} cache",
    "engine.max-cudagraph-capture-size": "CUDA graphs up to {} tokens",
    CLOCK: "a clock of {} MHz",
    PACE_TPOT: "a pace of {}",
}


def interaction(
    goal: str, baseline: Summary, whole: Trial, parts: Sequence[Trial], gain_of: Callable[[Trial], float]
) -> Interaction:
    """All are the search's trials: the confirmation sent other requests than the parts got."""
    names = [*(f"{_name(part.settings)} alone" for part in parts), "both" if len(parts) == 2 else "all"]
    rows, said = [], []
    for name, trial in zip(names, [*parts, whole], strict=True):
        gain = gain_of(trial) if trial.summary and Metric.parse(goal).value(trial.summary) is not None else None
        rows.append(Part(name=name, gain=gain, p95_changes=_p95_changes(baseline, trial.summary)))
        words = in_words(goal, None if gain is None else from_share(Metric.parse(goal), gain))
        if trial.status not in ("ok", "over-limit"):
            words = trial.status if gain is None else f"{words} ({trial.status})"
        said.append(f"{name}: {words}")
    return Interaction(
        knobs=list(whole.settings),
        alone={" + ".join(part.settings): row.gain for part, row in zip(parts, rows, strict=False)},
        together=rows[-1].gain,
        parts=rows,
        text=f"{'; '.join(said)} ({goal_figure(goal)}, in the search).",
    )


def in_short(settings: Settings) -> str:
    """Such as "speculation and a pace of 25ms"."""
    changes = without(settings, PACE_UNSTREAMED) or settings
    *most, last = (_name({knob: value}) for knob, value in changes.items())
    return f"{', '.join(most)} and {last}" if most else last


def _name(change: Settings) -> str:
    change = without(change, PACE_UNSTREAMED) or change
    known = [knob for knob in change if knob in NAMES]
    if len(known) != 1 or (len(change) > 1 and NAMES[known[0]] != "speculation"):
        return format_settings(change)
    value = str(change[known[0]])
    return NAMES[known[0]].format("FP8" if value.startswith("fp8") else value)


def _p95_changes(baseline: Summary, summary: Summary | None) -> dict[str, float | None]:
    """For each latency, its largest rise over the classes and the levels of load."""
    changes: dict[str, float | None] = {}
    for latency in ("ttft", "tpot", "e2e"):
        sides = [(part, summary.classes.get(name)) for name, part in baseline.classes.items()] if summary else []
        pairs = [[getattr(side, f"{latency}_s").p95 for side in pair] for pair in sides if pair[1]]
        changes[latency] = max((each for pair in pairs if (each := change_share(*pair)) is not None), default=None)
    return changes
