"""Tips for the router. Two of its policies need replicas, so they go with the layouts that have several."""

from collections.abc import Iterable, Iterator

from perwatt.knobs.families import REPLICAS
from perwatt.records.metric import ENERGY
from perwatt.records.plan import LeftOut
from perwatt.tune.catalogue.situation import Advice, Combination, Situation, Tip

POLICY = "router.policy"


def router_tips(situation: Situation, layouts: Iterable[Advice]) -> Iterator[Advice]:
    spread = [
        combination
        for combination in layouts
        if isinstance(combination, Combination) and combination.settings.get(REPLICAS, 1) > 1
    ]
    policies: dict[str, tuple[int, str]] = {}  # the payoff and the premise of each that applies
    window: list[Tip] = []
    if not situation.goal.is_latency:
        yield LeftOut(f"{POLICY}=length", "Grouping by length changes who waits, so it is tried for latency goals.")
    elif situation.has_mixed_lengths and not situation.one_at_a_time:
        payoff = situation.payoff(energy=0, throughput=0, ttft=40, tpot=20) + (10 if situation.gpus > 1 else -10)
        premise = "With mixed prompt lengths, it sends like with like and keeps short prompts from behind long ones."
        policies["length"] = payoff, premise
        premise = "A longer hold than 3 ms gathers more, and adds as much to TTFT."
        window = [Tip("router.window", ["10ms"], premise, payoff - 10)]
    else:
        yield LeftOut(f"{POLICY}=length", "Grouping by length needs a mix of short and long prompts in flight.")
    if spread and any(request_class.shares_prefix for request_class in situation.classes):
        premise = "With replicas, affinity keeps a conversation or a shared prefix where it is cached."
        policies["affinity"] = situation.payoff(energy=80, throughput=95, ttft=90, tpot=60), premise
    # A closed loop only slows down on fewer GPUs, and replicas on one GPU leave none to rest.
    if (
        spread
        and situation.gpus > 1
        and situation.goal == ENERGY
        and not any(request_class.closed for request_class in situation.classes)
    ):
        premise = "With replicas, gather fills few of them inside the SLOs, and the other GPUs rest."
        policies["gather"] = (90 if any(request_class.limited for request_class in situation.classes) else 50), premise
    if policies:
        ordered = sorted(policies, key=lambda name: -policies[name][0])
        yield Tip(POLICY, [*ordered], " ".join(policies[name][1] for name in ordered), policies[ordered[0]][0])
    yield from window
    for name in ("gather", "affinity"):
        if name in policies:
            yield Combination(spread[0].settings | {POLICY: name}, policies[name][0])
