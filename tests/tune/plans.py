"""Rig facts, workloads and the knobs that the tuner plans for them."""

from perwatt.engines.command import parse_command
from perwatt.records.gpu import Gpu
from perwatt.records.load import RequestClass
from perwatt.records.metric import Metric
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study, Target
from perwatt.tune.catalogue.choose_knobs import choose_knobs

EVERYTHING = ("engine.*", "env.*", "layout.*", "gpu.*", "router.*", "client.*")
A10 = {"name": "NVIDIA A10", "memory_bytes": 23 * 2**30, "power_limit_w": 150.0, "min_power_limit_w": 100.0}
H100 = {"name": "NVIDIA H100", "memory_bytes": 80 * 2**30, "power_limit_w": 700.0, "min_power_limit_w": 200.0}
DOCS_AND_CHATS = {
    "docs": RequestClass(concurrency=8, requests=8, prompt_tokens=1030, output_tokens=8),
    "chat": RequestClass(rate=0.33, prompt_tokens=40, output_tokens=8),
}


def rig(command, gpus=(), **more):
    parsed = parse_command(tuple(command.split()), None)
    found = [Gpu(uuid=f"GPU-{i}", host="h", max_sm_clock_mhz=1695, **gpu) for i, gpu in enumerate(gpus)]
    fields = {
        "engine": parsed.spec.kind,
        "command": tuple(command.split()),
        "flags": parsed.flags,
        "model": parsed.model,
        "priorities": parsed.spec.priorities,
        "gpus": found,
        "permitted": EVERYTHING,
    }
    return RigFacts(**fields | more)


def plan_for(facts, goal, workload=None, knobs=None, quantize=False, **main):
    workload = workload or {"main": RequestClass(**main)}
    study = Study(engine=Target(command=facts.command), workload=workload, knobs=knobs or {}, quantize=quantize)
    return choose_knobs(study, facts, Metric.parse(goal))
