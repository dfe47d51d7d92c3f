"""Gathers what the catalogue must know of the workload and the model, and asks it for a plan."""

import itertools
from bisect import bisect_right
from contextlib import suppress

from msgspec.structs import replace

from perwatt.engines.setting_rules import gpus_needed, inert
from perwatt.hardware.models import known_model
from perwatt.records.day import Day
from perwatt.records.errors import InputError
from perwatt.records.load import Load
from perwatt.records.metric import THROUGHPUT, Metric
from perwatt.records.plan import LeftOut, Plan
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study
from perwatt.tune.catalogue.draft_heads import is_at_hand, known_head
from perwatt.tune.catalogue.idle_switch import resting_share
from perwatt.tune.catalogue.propose import arrange, propose
from perwatt.tune.catalogue.situation import Model, Situation, Traffic
from perwatt.workload.arrivals import arrivals
from perwatt.workload.lengths import conversations
from perwatt.workload.saturate import saturating
from perwatt.workload.source import count_of, streams_of

SAMPLED_REQUESTS = 2000


def choose_knobs(study: Study, facts: RigFacts, goal: Metric, peak: Load | None = None, day: Day | None = None) -> Plan:
    """The study's own knobs where it names any, else the catalogue's."""
    load = saturating(study.load, facts, study.knobs)[0] if goal == THROUGHPUT else peak or study.load
    classes = [traffic_of(load, name) for name in load.classes]
    head = published_head(study, facts)
    situation = Situation(
        facts=facts,
        goal=goal,
        classes=classes,
        gpus=_gpus(study, facts),
        model=_model(study, facts),
        published_head=head,
        draft=study.draft or (head if head and not study.knobs and is_at_hand(head, facts) else None),
        quantize=study.quantize,
        resting_share=resting_share(study.load, day),
    )
    if not study.knobs:
        return propose(situation)
    plan = arrange(study.knobs, situation)
    inactive = inert({proposal.knob: proposal.values[0] for proposal in plan.knobs}, facts, study.workload)
    why = "Priority works only where the engine schedules by it and a class sends it. Name both knobs."
    unpaired = [LeftOut(knob, why) for knob in sorted(inactive) if "priority" in knob or "scheduling" in knob]
    return replace(plan, left_out=[*plan.left_out, *unpaired])


def published_head(study: Study, facts: RigFacts) -> str | None:
    heads = (known_head(name, facts.engine or "") for name in (facts.model, study.engine.model) if name)
    return next(filter(None, heads), None)


def traffic_of(load: Load, name: str) -> Traffic:
    request_class = load.classes[name]
    count = min(count_of(load, name) or SAMPLED_REQUESTS, SAMPLED_REQUESTS)
    requests = list(
        itertools.islice(itertools.chain.from_iterable(conversations(name, request_class, load.seed)), count)
    )
    prompts = sorted(request.prompt_tokens for request in requests)
    streams = streams_of(request_class)
    return Traffic(
        name=name,
        short=prompts[len(prompts) // 10],
        typical=prompts[len(prompts) // 2],
        long=prompts[len(prompts) * 95 // 100],
        longest=max(request.prompt_tokens + request.output_tokens for request in requests),
        output=round(sum(request.output_tokens for request in requests) / len(requests)),
        peak_concurrency=min(streams, count_of(load, name) or streams)
        if streams
        else _largest_burst(load, name, count),
        closed=bool(streams),
        limited=tuple(Metric.parse(name).quantity for name in request_class.limits),
        shares_prefix=any(request.blocks for request in requests),
        real_text=bool(request_class.prompts),
    )


def _gpus(study: Study, facts: RigFacts) -> int:
    """Unless the study names its GPUs, a layout keeps to as many as the command uses: the rest may be another's."""
    local = sum(gpu.max_sm_clock_mhz is not None for gpu in facts.gpus)  # dcgm-exporter gives no clock range
    return local if facts.simulated or study.gpus else min(local, gpus_needed({}, facts))


def _largest_burst(load: Load, name: str, count: int) -> int:
    if load.classes[name].rate == "auto":
        return 1
    times = [time for time in itertools.islice(arrivals(load, name), count) if time <= (load.duration_s or time)]
    return max((bisect_right(times, time + 1) - place for place, time in enumerate(times)), default=1)


def _model(study: Study, facts: RigFacts) -> Model | None:
    for name in filter(None, (facts.model, study.engine.model)):
        with suppress(InputError):  # the engine may well run a model whose config is new to us
            if shape := known_model(name):
                return Model(
                    weight_bytes=shape.weight_bytes,
                    kv_bytes_per_token=shape.kv_bytes(),
                    widths=tuple(filter(shape.splits_over, range(1, 65))),
                    has_mtp=shape.mtp_layers > 0,
                    quantized=shape.precision != "bf16",
                    state_block_bytes=min(shape.kv_layers, shape.recurrent_layers) * shape.state_layer_bytes(),
                )
    return None
