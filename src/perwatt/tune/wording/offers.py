"""What looser limits would buy, in words and as the flags that allow it."""

import math
from collections.abc import Mapping

from perwatt.knobs.families import PACE_TPOT, PACE_UNSTREAMED
from perwatt.knobs.pace import server_pace_s
from perwatt.records.load import RequestClass
from perwatt.records.metric import Metric
from perwatt.records.reasons import Blocked
from perwatt.records.settings import Settings, without
from perwatt.records.summary import Summary
from perwatt.records.tune_result import Offer, Trial
from perwatt.tune.catalogue.idle_switch import COST, has_idle_switch
from perwatt.tune.wording.day import short_of_headroom
from perwatt.tune.wording.knob_effects import blocked_note
from perwatt.tune.wording.parts import in_short
from perwatt.tune.wording.reasons import reason_text
from perwatt.wording.phrases import percent, seconds

# What a limit is set above the value that was seen, so that other requests keep it too. A pace holds TPOT steady.
MARGINS = {"tpot": 1.05, "ttft": 1.25, "e2e": 1.25}
SLOWER = 1.25  # times the recipe's own pace: with less, the pace is not what the offer is about


def offer(
    blocked: Blocked, gain: float, goal: str, recipe: Settings, baseline: Summary, classes: Mapping[str, RequestClass]
) -> Offer:
    """`gain` is over the baseline, and for the whole day if the study has levels of load."""
    trial, slo = blocked.trial, _slo_flag(blocked.needs, classes)
    pace_s = server_pace_s(trial.settings) or 0.0
    if pace_s > SLOWER * (server_pace_s(recipe) or 0.0) and goal == "energy" and trial.summary:
        others = without(trial.settings, PACE_TPOT, PACE_UNSTREAMED)
        text = f"At {1 / pace_s:.0f} tokens/s a stream{f' with {in_short(others)}' if others else ''}: "
        text += f"{_trade(gain, baseline, trial.summary)}. Add --slo {slo}"
    elif goal == "energy" and has_idle_switch(trial.settings) and not has_idle_switch(recipe):
        # Its saving lies in the quiet hours, so the figure of the usual level would understate it.
        text = (
            f"With {in_short(trial.settings)}: {percent(gain)} less energy in all, and likely more (not yet proved), "
        )
        text += f"but {reason_text(blocked.breaches[0])}. {COST} Add --slo {slo}"
    else:
        text = blocked_note(blocked, goal, recipe, f"Add --slo {slo}", f"A trial with {in_short(trial.settings)}")
    return Offer(settings=trial.settings, gain=gain, slo=slo, text=text)


def offer_without_headroom(trial: Trial, gain: float, baseline: Summary, wanted_per_s: float, share: float) -> Offer:
    assert trial.summary
    text = f"With {in_short(trial.settings)}: {_trade(gain, baseline, trial.summary)}. "
    text += f"But {short_of_headroom(wanted_per_s, share)}. If your traffic can't grow, add --headroom 0%"
    return Offer(settings=trial.settings, gain=gain, slo="", flag="--headroom 0%", text=text)


def _trade(gain: float, baseline: Summary, offered: Summary) -> str:
    after, before = seconds(offered.e2e_s.p95), seconds(baseline.e2e_s.p95)
    return f"{percent(gain)} less energy, replies take {after} instead of {before} (p95; not yet proved)"


def _slo_flag(needs: Mapping[str, float], classes: Mapping[str, RequestClass]) -> str:
    """With several classes, it names only the limits that must move. With one, --slo replaces all, so it has all."""
    limits = {name: _rounded_up(MARGINS[Metric.parse(name).quantity] * seen_s) for name, seen_s in needs.items()}
    if len(classes) == 1:
        (only,) = classes.values()
        now: dict[str, float] = {name: limit_s or math.inf for name, limit_s in only.slo.items()}
        limits = now | {Metric.parse(name).short_name: limit_s for name, limit_s in limits.items()}
    return ",".join(f"{name}={_written(limit_s)}" for name, limit_s in limits.items())


def _rounded_up(limit_s: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(limit_s)) - 1)
    return math.ceil(limit_s / unit) * unit


def _written(limit_s: float) -> str:
    return "none" if limit_s == math.inf else f"{limit_s * 1000:g}ms" if limit_s < 1 else f"{limit_s:g}s"
