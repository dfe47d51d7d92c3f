"""The same traffic on fewer GPUs: a GPU that serves anything at all draws most of its full power."""

from collections.abc import Callable, Iterator

from perwatt.engines.defaults import default_value, given, replica_count
from perwatt.engines.setting_rules import gpus_needed
from perwatt.knobs.families import ENGINE, REPLICAS, TENSOR_PARALLEL
from perwatt.records.metric import ENERGY
from perwatt.records.plan import Lever
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings
from perwatt.tune.catalogue.situation import Advice, Combination, Situation, Tip, within

RANK_FLAGS = ("data-parallel-size", "dp-size")
SEQUENCES = ENGINE.knob("max-num-seqs")
CACHE_AND_WEIGHTS = 0.85  # the share of a GPU's memory that vLLM leaves for them, at the least
PAYOFF = 85  # It is above most flags, because none saves as much as a GPU that stops.


def replicas_of(settings: Settings, facts: RigFacts) -> int:
    """The number of engines that each hold the whole model, data-parallel ranks included."""
    ranks = [count for flag in RANK_FLAGS if isinstance(count := given(flag, settings, facts), int)]
    return replica_count(settings, facts) * max(ranks, default=1)


def gpus_in_use(settings: Settings, facts: RigFacts) -> int:
    return replica_count(settings, facts) * gpus_needed(settings, facts)


def fewest_replicas(now: int) -> int:
    """A service that can lose a replica today must still be able to."""
    return min(2, now)


def tips(situation: Situation, fits: Callable[[int, int], bool]) -> Iterator[Advice]:
    """`fits` says whether the model fits a given number of GPUs, given how many it runs on now."""
    if (
        situation.goal != ENERGY
        or all(request_class.closed for request_class in situation.classes)
        or situation.flag_number("nnodes", 1) > 1
    ):
        return
    premise = "Where the traffic fits fewer GPUs, the rest draw only their idle power, and can go to other work."
    replicas = situation.facts.replicas
    if counts := within([*_fewer(replicas), 2], fewest_replicas(replicas), replicas - 1):
        yield Tip(REPLICAS, counts, premise, PAYOFF)
        yield from (Combination({REPLICAS: count}, PAYOFF) for count in counts[:2])
        yield Lever([{REPLICAS: count} for count in sorted(counts, reverse=True)])
    flag = next((flag for flag in RANK_FLAGS if situation.flag_number(flag, 1) > 1), None)
    if flag:
        fewer = _fewer(situation.flag_number(flag, 1))
        yield Tip(ENGINE.knob(flag), fewer, premise, PAYOFF)
        yield from (Combination({ENGINE.knob(flag): ranks}, PAYOFF) for ranks in fewer[:2])
        yield Lever([{ENGINE.knob(flag): ranks} for ranks in sorted(fewer[:3], reverse=True)])
    now = default_value(TENSOR_PARALLEL, situation.facts)
    if not isinstance(now, int) or now > situation.gpus or situation.facts.engine == "llama.cpp":
        return
    if not (widths := [width for width in range(1, now) if now % width == 0 and fits(width, now)]):
        return
    yield Tip(TENSOR_PARALLEL, widths, premise, PAYOFF)
    narrower = {width: {TENSOR_PARALLEL: width} | _smaller_batch(situation, width) for width in widths}
    if batches := [settings[SEQUENCES] for settings in narrower.values() if SEQUENCES in settings]:
        yield Tip(SEQUENCES, batches, "On fewer GPUs, a hybrid model starts only with a smaller batch.", PAYOFF)
    yield Combination(narrower[widths[0]], PAYOFF)
    yield Lever([narrower[width] for width in reversed(widths)], first=len(widths) - 1)
    if not flag and replicas == 1 and (counts := [count for count in _fewer(now // widths[0]) if count > 1]):
        yield Tip(REPLICAS, counts, premise, PAYOFF)
        yield Combination(narrower[widths[0]] | {REPLICAS: counts[0]}, PAYOFF)


def _smaller_batch(situation: Situation, width: int) -> dict[str, int]:
    """The max-num-seqs that a hybrid model needs at this width, where the one in force is too large."""
    model, facts = situation.model, situation.facts
    memory = min((gpu.memory_bytes for gpu in facts.gpus if gpu.memory_bytes), default=0)
    if not model or not model.state_block_bytes or not memory or facts.engine != "vllm":
        return {}
    most = int((CACHE_AND_WEIGHTS * memory * width - model.weight_bytes) / model.state_block_bytes)
    return {SEQUENCES: 1 << most.bit_length() - 1} if 0 < most < situation.flag_number("max-num-seqs", 1024) else {}


def _fewer(count: int) -> list[int]:
    return within([count // 2, count // 4, 1, count * 3 // 4, count - 1], 1, count - 1)
