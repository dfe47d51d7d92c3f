"""Turns the tips that apply into a plan: those that the rig permits, highest payoff first."""

import math
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgspec.structs import replace

from perwatt.engines import setting_rules
from perwatt.engines.defaults import is_default, long_name
from perwatt.knobs.families import ENGINE, GPU, is_pace, needs_restart
from perwatt.records.plan import LeftOut, Plan, Proposal
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import DEFAULT, format_value, settings_key
from perwatt.tune.catalogue import llama_cpp, machine, pacing, sglang, vllm
from perwatt.tune.catalogue.situation import Advice, Combination, Situation, Tip

ENGINE_TIPS = {"vllm": vllm.tips, "sglang": sglang.tips, "llama.cpp": llama_cpp.tips}
MIN_COMBINATION_PAYOFF = 15  # A combination with a lower payoff is not worth a start of its own.


def propose(situation: Situation) -> Plan:
    """The plan for a study that names no knobs."""
    facts, advice = situation.facts, _advice(situation)
    left_out = [item for item in advice if isinstance(item, LeftOut)]
    if not any(pattern == "*" or ENGINE.owns(pattern) for pattern in facts.permitted):
        # Where no engine flag can be set, the reasons for leaving out single flags are only noise.
        left_out = [item for item in left_out if not fnmatchcase(item.tip, ENGINE.knob("*"))]
    combinations = [item.settings for item in advice if isinstance(item, Combination)]
    tips = []
    for tip in (item for item in advice if isinstance(item, Tip)):
        distinct = {format_value(value): value for value in tip.values}.values()
        values = [value for value in distinct if _is_new(tip.knob, value, combinations, facts)]
        if values and (why := _why_not_allowed(tip.knob, values[0], facts)):
            left_out.append(LeftOut(tip.knob, why))
        elif values:
            tips.append(replace(tip, values=values))
    return _plan(tips, advice, left_out, facts)


def arrange(knobs: Mapping[str, Sequence[Any]], situation: Situation) -> Plan:
    """The user's own knobs and values, in the catalogue's order and with its combinations of them."""
    facts, advice = situation.facts, _advice(situation)
    known = {item.knob: item for item in advice if isinstance(item, Tip) and item.values}
    tips, left_out = [], []
    for knob, listed in knobs.items():
        same = [value for value in listed if value != DEFAULT and is_default(knob, value, facts)]
        left_out += [LeftOut(f"{knob}={format_value(value)}", "The baseline has that already.") for value in same]
        if not (values := [value for value in listed if not is_default(knob, value, facts)]):
            continue
        if tip := known.get(long_name(knob, facts)):
            tips.append(replace(tip, knob=knob, values=_nearest_first(values, tip.values[0])))
        else:
            tips.append(Tip(knob, values))
    return _plan(tips, advice, left_out, facts)


def _advice(situation: Situation) -> list[Advice]:
    engine = situation.facts.engine
    advice = [*(ENGINE_TIPS[engine](situation) if engine else ()), *machine.tips(situation), *pacing.tips(situation)]
    # Several tips for one knob are merged, with the values of the highest payoff first.
    tips: dict[str, Tip] = {}
    for tip in (item for item in advice if isinstance(item, Tip)):
        first, second = sorted([tips.get(tip.knob, tip), tip], key=lambda each: -each.payoff)
        tips[tip.knob] = tip if first is second else replace(first, values=[*first.values, *second.values])
    return [*tips.values(), *(item for item in advice if not isinstance(item, Tip))]


def _plan(tips: list[Tip], advice: Iterable[Advice], left_out: list[LeftOut], facts: RigFacts) -> Plan:
    offered = {tip.knob: tip.values for tip in tips}
    combinations = sorted(
        (item for item in advice if isinstance(item, Combination)), key=lambda combination: -combination.payoff
    )
    nearest = [
        _nearest(combination.settings, offered, facts)
        for combination in combinations
        if combination.payoff >= MIN_COMBINATION_PAYOFF
    ]
    usable = {
        settings_key(g): g
        for g in nearest
        if g and not setting_rules.invalid(g, facts) and not setting_rules.inert(g, facts)
    }
    ordered = sorted(tips, key=lambda tip: -tip.payoff)
    return Plan(
        knobs=[Proposal(tip.knob, tip.values, tip.premise) for tip in ordered],
        companions=list(usable.values()),
        left_out=left_out,
    )


def _nearest(wanted: Mapping[str, Any], offered: Mapping[str, list[Any]], facts: RigFacts) -> dict[str, Any]:
    targets = {knob: wanted[name] for knob in offered if (name := long_name(knob, facts)) in wanted}
    return {knob: _nearest_first(offered[knob], v)[0] for knob, v in targets.items() if not is_default(knob, v, facts)}


def _nearest_first(values: Iterable[Any], target: Any) -> list[Any]:
    def distance(value: Any) -> float:
        if all(isinstance(number, int | float) and number > 0 for number in (value, target)):
            return abs(math.log(value / target))
        return 0.0 if value == target else math.inf

    return sorted(values, key=distance)


def _is_new(knob: str, value: Any, combinations: list[dict[str, Any]], facts: RigFacts) -> bool:
    """Whether the value is not the default, and can start either alone or in one of its combinations."""
    ways = [{knob: value}, *(combination for combination in combinations if combination.get(knob) == value)]
    return not is_default(knob, value, facts) and not all(setting_rules.invalid(way, facts) for way in ways)


def _permitted(knob: str, facts: RigFacts) -> bool:
    return any(fnmatchcase(knob, pattern) for pattern in facts.permitted)


def _why_not_allowed(knob: str, value: Any, facts: RigFacts) -> str | None:
    if not _permitted(knob, facts):
        if GPU.owns(knob):
            return "GPUs are changed only with --gpu-control, which needs root."
        if (needs_restart(knob) or is_pace(knob)) and not facts.command and not facts.simulated:
            return "It needs a restart: give the server's command after -- in place of --url."
        return "This rig can't set it."
    if setting_rules.changes_text({knob: value}, facts) and not facts.makes_text:
        return "It can change the text, and a simulated rig makes none to check. Name it as a knob to try it."
    can_switch = any(_permitted(switch, facts) for switch in setting_rules.PRIORITY_SWITCHES)
    if setting_rules.sends_priority(knob) and setting_rules.ignores_priority({}, facts) and not can_switch:
        return "The engine does not schedule by priority."
    return None
