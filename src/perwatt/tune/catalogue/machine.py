"""Tips around the engine: the GPUs' power and clock, the layout, the router and the clients."""

import math
from collections.abc import Iterator
from functools import partial

from perwatt.engines.defaults import GIB, default_value
from perwatt.engines.spec import SPREADING_FLAGS
from perwatt.knobs.families import CLIENT
from perwatt.records.metric import ENERGY, THROUGHPUT
from perwatt.records.plan import LeftOut, Lever
from perwatt.tune.catalogue import fewer_gpus as fewer_gpus
from perwatt.tune.catalogue.routing import router_tips
from perwatt.tune.catalogue.situation import Advice, Combination, Situation, Tip, within

CAP_SHARES = (0.8, 0.7, 0.6, 0.5, 0.9)  # of the power limit. The likeliest to help comes first.
CLOCK_SHARES = (0.7, 0.6, 0.8, 0.5, 0.9, 0.65, 0.55)  # of the highest clock, in the same order
CLOCK_STEP_MHZ = 15  # NVIDIA GPUs have a clock at each multiple
SMALL_MODEL_BYTES = 4 * GIB  # A step of such a model is so short that the engine's CPU time matters.
USABLE_MEMORY = 0.9  # the share that engines take by default
RUNTIME_BYTES = 2 * GIB  # of each process on a GPU: its context, graphs and activations


def tips(situation: Situation) -> Iterator[Advice]:
    if situation.facts.gpus:
        yield from _power(situation)
    layouts = list(_layout(situation)) if situation.gpus else []
    yield from layouts
    if situation.gpus:
        yield from fewer_gpus.tips(situation, partial(_fits, situation))
    yield from router_tips(situation, layouts)
    yield from _clients(situation)


def _power(situation: Situation) -> Iterator[Advice]:
    if situation.goal != ENERGY:
        yield LeftOut("gpu.power-limit and gpu.clock", "They trade speed for energy, and the goal is not energy.")
        return
    gpus = [
        gpu for gpu in situation.facts.gpus if gpu.max_sm_clock_mhz or gpu.min_power_limit_w
    ]  # Only local GPUs have them.
    limit, top = default_value("gpu.power-limit", situation.facts), default_value("gpu.clock", situation.facts)
    if limit and gpus and all(gpu.min_power_limit_w for gpu in gpus):
        floor = max(gpu.min_power_limit_w or 0 for gpu in gpus)
        caps = within((max(math.ceil(floor), 5 * round(share * limit / 5)) for share in CAP_SHARES), floor, limit - 1)
        premise = "It saves energy only where the GPU would draw more than the cap, as in prefill and large batches."
        yield Tip("gpu.power-limit", caps, premise, 90)
    else:
        yield LeftOut("gpu.power-limit", "These GPUs have no power limit that can be set.")
    if top:
        floor = max(gpu.min_sm_clock_mhz or 0 for gpu in gpus)
        clocks = within((CLOCK_STEP_MHZ * round(share * top / CLOCK_STEP_MHZ) for share in CLOCK_SHARES), floor, top)
        premise = "Decoding waits for memory, so a lower, steady clock costs little speed, even where no cap engages."
        yield Tip("gpu.clock", clocks, premise, 95)
        if clocks:
            falling = sorted(clocks, reverse=True)
            yield Lever([{"gpu.clock": clock} for clock in falling], first=falling.index(clocks[0]))
    yield LeftOut("nvidia-smi -ac", "Application clocks are deprecated; gpu.clock locks the clock instead.")


def _layout(situation: Situation) -> Iterator[Advice]:
    if situation.facts.replicas > 1:
        yield LeftOut("other layouts", "The file's replicas may be on different hosts, so only fewer GPUs are tried.")
        return
    gpus, now = situation.gpus, default_value("layout.tensor-parallel", situation.facts)
    spread = [f for f in (*SPREADING_FLAGS, "nnodes", "attn-dp-size") if situation.flag_number(f, 1) > 1]
    if spread == ["data-parallel-size"] and isinstance(now, int) and now > 1 and _fits(situation, 1, now):
        ranks = {
            "engine.tensor-parallel-size": 1,
            "engine.data-parallel-size": now * situation.flag_number(spread[0], 1),
        }
        premise = "The model fits one GPU, and ranks that each hold all of it need no traffic between GPUs."
        payoff = situation.payoff(energy=75, throughput=90, ttft=55, tpot=40)
        yield from (Tip(knob, [value], premise, payoff) for knob, value in ranks.items())
        yield Combination(ranks, payoff)
    if spread or not isinstance(now, int) or now > gpus:
        yield LeftOut("layout", "The command spreads the model over its GPUs in a way of its own.")
        return
    if len(situation.facts.gpus) > gpus:
        yield LeftOut("layouts on more GPUs", f"The command uses {gpus}. Name those that it may use with --gpus.")
    splits = situation.facts.engine != "llama.cpp"
    widths = [
        width for width in range(1, gpus + 1 if splits else 2) if gpus % width == 0 and _fits(situation, width, now)
    ]
    # With one request at a time, replicas stand idle: only splitting the model wider can help.
    layouts = [(width, 1 if situation.one_at_a_time else gpus // width) for width in widths]
    layouts = [layout for layout in layouts if layout != (now, 1)]
    payoff = situation.payoff(energy=75, throughput=90, ttft=55, tpot=55)
    for place, (width, replicas) in enumerate(layouts[:: -1 if situation.goal.quantity == "tpot" else 1][:2]):
        yield Combination({"layout.tensor-parallel": width, "layout.replicas": replicas}, payoff - 30 * place)
    counts = [replicas for _, replicas in layouts]
    if splits and situation.model and gpus == 1 and situation.model.weight_bytes > SMALL_MODEL_BYTES:
        yield LeftOut("two replicas on each GPU", "One engine keeps a GPU busy with a model of this size.")
    elif splits and situation.model and situation.streams >= 4 and _fits(situation, 1, now, sharing=2):
        counts.append(2 * gpus)
        yield Combination({"layout.tensor-parallel": 1, "layout.replicas": 2 * gpus}, 15)
    elif splits:
        yield LeftOut("two replicas on each GPU", "It needs several streams, and a model known to fit a GPU twice.")
    premise = "Splitting the model shortens a step but adds traffic between GPUs. Tried with the replicas that fit."
    yield Tip("layout.tensor-parallel", [width for width, _ in layouts], premise, payoff)
    premise = "Replicas need no traffic between GPUs. Two on one GPU each read the weights, which may cost energy."
    yield Tip("layout.replicas", counts, premise, payoff if layouts else 15)


def _fits(situation: Situation, width: int, now: int, sharing: int = 1) -> bool:
    memory = min((gpu.memory_bytes for gpu in situation.facts.gpus if gpu.memory_bytes), default=0)
    if not situation.model or not memory:
        return sharing == 1 and now / 2 <= width <= 2 * now  # Without the sizes, only a start can tell.
    need = situation.model.weight_bytes + situation.model.kv_bytes_per_token * max(
        request_class.longest for request_class in situation.classes
    )
    return width in situation.model.widths and need / width + RUNTIME_BYTES <= USABLE_MEMORY * memory / sharing


def _clients(situation: Situation) -> Iterator[Advice]:
    if (
        situation.goal != THROUGHPUT
        or len(situation.classes) > 1
        or not situation.classes[0].closed
        or situation.one_at_a_time
    ):
        return
    request_class = situation.classes[0]
    premise = "For batch work: a client that keeps too little in flight starves the GPU. Each request takes longer."
    streams = within([2 * request_class.peak_concurrency, 4 * request_class.peak_concurrency], 2, 16384)
    yield Tip(CLIENT.knob(f"{request_class.name}.concurrency"), streams, premise, 60)
