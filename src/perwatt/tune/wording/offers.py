"""What looser limits would buy, in words and as the flag that allows it."""

import math
from collections.abc import Mapping

from perwatt.analysis.score import lead, to_share
from perwatt.knobs.families import PACE_TPOT
from perwatt.knobs.pace import server_pace_s
from perwatt.records.load import RequestClass
from perwatt.records.metric import Metric
from perwatt.records.reasons import Blocked
from perwatt.records.settings import Settings, format_settings, without
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Offer
from perwatt.tune.wording.knob_effects import blocked_note
from perwatt.wording.phrases import percent, seconds

# What a limit is set above the figure that was seen, so that other requests keep it too. A pace holds TPOT steady.
MARGINS = {"tpot": 1.05, "ttft": 1.25, "e2e": 1.25}
SLOWER = 1.25  # times the recipe's own pace: with less, the pace is not what the offer is about


def offer(
    blocked: Blocked, goal: str, recipe: Settings, baseline: Summary, classes: Mapping[str, RequestClass]
) -> Offer:
    trial = blocked.trial
    slo: dict[str, float] = {}
    for kind in classes.values():
        slo |= {figure: max(slo.get(figure, 0.0), limit_s or math.inf) for figure, limit_s in kind.slo.items()}
    for figure, seen_s in blocked.needs.items():
        slo[figure] = max(slo.get(figure, 0.0), _rounded_up(MARGINS[Metric.parse(figure).quantity] * seen_s))
    flag = ",".join(f"{figure}={_written(limit_s)}" for figure, limit_s in slo.items())
    gain = to_share(Metric.parse(goal), lead(Metric.parse(goal), baseline, trial.summary) or 0.0)
    how = f"Add --slo {flag}" if len(classes) == 1 else f"Give each class the SLOs {flag}"
    pace_s = server_pace_s(trial.settings) or 0.0
    if pace_s > SLOWER * (server_pace_s(recipe) or 0.0) and goal == "energy" and trial.summary:
        others = without(trial.settings, PACE_TPOT)
        text = f"At {1 / pace_s:.0f} tokens/s a stream{f' with {format_settings(others)}' if others else ''}: "
        where = " at a middling load" if len(baseline.classes) > len(classes) else ""  # The rest are other levels'.
        text += f"{percent(gain)} less energy{where}, replies take {seconds(trial.summary.e2e_s.p95)} instead of "
        text += f"{seconds(baseline.e2e_s.p95)} (p95; not yet proved). {how}"
    else:
        text = blocked_note(blocked, goal, recipe, how)
    return Offer(settings=trial.settings, gain=gain, slo=flag, text=text)


def _rounded_up(limit_s: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(limit_s)) - 1)
    return math.ceil(limit_s / unit) * unit


def _written(limit_s: float) -> str:
    return "none" if limit_s == math.inf else f"{limit_s * 1000:g}ms" if limit_s < 1 else f"{limit_s:g}s"
