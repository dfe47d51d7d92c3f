"""Turns the tips that apply into a plan: those that the rig permits, highest payoff first."""

import math
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgspec.structs import replace

from perwatt.engines import setting_rules
from perwatt.engines.defaults import is_default, long_name
from perwatt.knobs.families import ENGINE, GPU, PACE_TPOT, is_pace, needs_restart
from perwatt.knobs.values import AUTO
from perwatt.records.plan import LeftOut, Lever, Plan, Proposal
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import DEFAULT, format_value, settings_key
from perwatt.tune.catalogue import idle_switch, llama_cpp, machine, pacing, sglang, vllm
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
    combinations += [step for item in advice if isinstance(item, Lever) for step in item.steps]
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
    knobs = {**_allowed_by_flags(situation, known, knobs), **knobs}
    for knob, listed in knobs.items():
        same = [value for value in listed if value != DEFAULT and is_default(knob, value, facts)]
        left_out += [LeftOut(f"{knob}={format_value(value)}", "The baseline has that already.") for value in same]
        if not (values := [value for value in listed if not is_default(knob, value, facts)]):
            continue
        if tip := known.get(long_name(knob, facts)):
            tips.append(replace(tip, knob=knob, values=_nearest_first(values, tip.values[0])))
        else:
            tips.append(Tip(knob, values))
    covered = {knob for lever in _levers(advice, tips) for knob in lever.knobs}
    advice += [lever for tip in tips if tip.knob not in covered and not is_pace(tip.knob) for lever in _levers_of(tip)]
    return _plan(tips, advice, left_out, facts)


def _allowed_by_flags(situation: Situation, known: Mapping[str, Tip], named: Mapping[str, Any]) -> dict[str, list[Any]]:
    """--draft and --quantize add their knobs to those that the user has named."""
    without = _advice(replace(situation, draft=None, quantize=False))
    usual = {item.knob: item.values for item in without if isinstance(item, Tip)}
    taken = {long_name(knob, situation.facts) for knob in named}
    return {
        knob: values
        for knob, tip in known.items()
        if knob not in taken and _permitted(knob, situation.facts)
        if (values := [value for value in tip.values if value not in usual.get(knob, ())])
    }


def _levers_of(tip: Tip) -> list[Lever]:
    """A named knob's numbers are the steps of one lever. Any other value is a lever of its own."""
    if not all(type(value) in (int, float) for value in tip.values):
        return [Lever([{tip.knob: value}]) for value in tip.values]
    ordered = sorted(tip.values, reverse=True)
    return [Lever([{tip.knob: value} for value in ordered], first=ordered.index(tip.values[0]))]


def _levers(advice: Iterable[Advice], tips: Iterable[Tip]) -> list[Lever]:
    """The levers whose every step the plan allows."""
    offered = {tip.knob: tip.values for tip in tips}
    return [
        lever
        for lever in advice
        if isinstance(lever, Lever)
        and all(value in offered.get(knob, ()) for step in lever.steps for knob, value in step.items())
    ]


def _advice(situation: Situation) -> list[Advice]:
    engine = situation.facts.engine
    advice = [*(ENGINE_TIPS[engine](situation) if engine else ()), *machine.tips(situation), *pacing.tips(situation)]
    advice += idle_switch.tips(situation)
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
    fits_pace = offered.get(PACE_TPOT) == [AUTO]
    levers = _levers(advice, tips) if fits_pace else []
    # A lever gets its trials with its pace and beside the others, and needs none alone.
    steps = [step for lever in levers for step in lever.steps]
    return Plan(
        knobs=[Proposal(tip.knob, tip.values, tip.premise) for tip in ordered],
        companions=[settings for settings in usable.values() if settings not in steps],
        left_out=left_out,
        levers=sorted(levers, key=lambda lever: -max(tip.payoff for tip in tips if tip.knob in lever.knobs)),
        paces={PACE_TPOT: AUTO} if fits_pace else {},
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
    can_switch = any(_permitted(switch, facts) for switch in setting_rules.PRIORITY_SWITCHES)
    if setting_rules.sends_priority(knob) and setting_rules.ignores_priority({}, facts) and not can_switch:
        return "The engine does not schedule by priority."
    return None
