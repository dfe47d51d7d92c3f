"""Simulated studies drawn from a seed, each with a true rig that differs from the simulator that guides the search.

A true rig has other coefficients, a variable that the simulator does not model, and one value of a flag with an effect
of its own. Every setting is simulated once, into a table in ~/.cache/perwatt.
"""

import hashlib
import itertools
import json
import random
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from perwatt.analysis.summary import summarize
from perwatt.engines.defaults import is_default
from perwatt.engines.setting_rules import inert
from perwatt.hardware.gpus import find_gpus
from perwatt.knobs.families import ENGINE
from perwatt.records.errors import Crashed
from perwatt.records.load import Distribution, RequestClass
from perwatt.records.metric import ENERGY, THROUGHPUT, Metric
from perwatt.records.settings import DEFAULT, settings_key, without, without_defaults
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig
from perwatt.sim.startup import Machine

CACHE = Path("~/.cache/perwatt/tables").expanduser()
STEP, SEQS = "engine.max-num-batched-tokens", "engine.max-num-seqs"
THRESHOLD, GRAPH = "engine.long-prefill-token-threshold", "engine.max-cudagraph-capture-size"
UNSEEN = "env.VLLM_ATTENTION_BACKEND"
WITHIN = 0.03  # of the best
LEAST_GAIN = 0.06  # A study with less to gain is drawn again: its baseline is all but the answer.
GPU_SD, HOST_SD = 0.15, 0.35  # of the logarithm of a true coefficient
UNSEEN_EFFECT = 0.08  # at most, either way
PAIRS = {
    "h100-sxm": ["qwen3-14b", "gemma-3-12b", "qwen3-30b-a3b"],
    "h200": ["qwen3-32b", "mistral-nemo", "gpt-oss-20b"],
    "a100": ["llama-3.1-8b", "phi-4"],
    "l40s": ["mistral-7b", "qwen3-4b"],
    "rtx-4090": ["qwen2.5-3b", "llama-3.2-3b"],
}


def varied(mean):
    return Distribution(distribution="lognormal", mean=mean, stddev=mean / 2, max=3 * mean)


def gpu_knobs(gpu):
    caps = [max(gpu.min_power_limit_w, 5 * round(share * gpu.power_limit_w / 5)) for share in (0.8, 0.6)]
    clocks = [15 * round(share * gpu.max_clock_mhz / 15) for share in (0.9, 0.8, 0.7, 0.6, 0.5)]
    return {"gpu.clock": clocks, "gpu.power-limit": list(dict.fromkeys(map(int, caps)))}


def chat(draw, gpu):
    """Energy of an open loop, at a share of the rate that its prompts alone would allow."""
    main = RequestClass(rate=1, prompt_tokens=varied(draw.choice([500, 1000, 2000])), output_tokens=varied(100))
    knobs = gpu_knobs(gpu) | {STEP: [512, 1024, 4096], GRAPH: [1024, 2048], THRESHOLD: [512]}
    return 1, "", {"goal": "energy", "tolerance": draw.choice([0.1, 0.2])}, {"main": main}, knobs


def layouts(draw, gpu):
    main = RequestClass(concurrency=draw.choice([8, 16]), prompt_tokens=varied(1000), output_tokens=varied(100))
    knobs = {"layout.tensor-parallel": [1], "layout.replicas": [2], STEP: [512, 1024, 4096], GRAPH: [2048]}
    return (
        2,
        "-tp 2",
        {"goal": "energy", "tolerance": draw.choice([0.1, 0.3])},
        {"main": main},
        gpu_knobs(gpu) | knobs,
    )


def batch(draw, gpu):
    main = RequestClass(concurrency=32, prompt_tokens=varied(draw.choice([300, 1000])), output_tokens=varied(100))
    knobs = {SEQS: [8, 24, 32, 64], STEP: [256, 512, 1024, 4096], GRAPH: [512, 1024, 2048], THRESHOLD: [256]}
    knobs |= {"engine.kv-cache-dtype": ["fp8"], "client.main.concurrency": [48]}
    return 1, "--max-num-seqs 16", {"goal": "throughput", "tolerance": draw.choice([0.5, 1.0])}, {"main": main}, knobs


def mixed(draw, gpu):
    workload = {
        "docs": RequestClass(concurrency=draw.choice([2, 4]), prompt_tokens=varied(5000), output_tokens=varied(50)),
        "chat": RequestClass(rate=1, prompt_tokens=varied(200), output_tokens=varied(50)),
    }
    knobs = {STEP: [256, 512, 1024, 4096], THRESHOLD: [128, 256, 512, 1024], GRAPH: [1024, 2048], SEQS: [8]}
    knobs |= {"engine.scheduling-policy": ["priority"], "client.chat.priority": ["high"]}
    return 1, "", {"goal": "chat.ttft_p95", "tolerance": draw.choice([0.2, 0.5])}, workload, knobs


KINDS = [chat, layouts, batch, mixed]


def tables(first):
    """The studies from this seed on, the kinds in turn."""
    seeds = itertools.count(first)
    for kind in itertools.cycle(KINDS):
        yield next(table for seed in seeds if (table := Table(kind, seed)).gain >= LEAST_GAIN)


class Table:
    """Settings to figures, in the words of the scripted rig."""

    def __init__(self, kind, seed):
        draw = random.Random(seed)
        profile = draw.choice(list(PAIRS))
        gpu, model = find_gpus(profile)[0], draw.choice(PAIRS[profile])
        count, flags, keys, workload, knobs = kind(draw, gpu)
        command = ("vllm", "serve", model, "--max-model-len", "16384", *flags.split())
        study = _timed(
            Study(engine=Target(simulate=f"{profile}:{count}", command=command), workload=workload, **keys), draw
        )
        rig = SimulatedRig(study, Machine(gpu=replace(gpu, fit=_other(gpu.fit, draw)), count=count))
        self.name = f"{seed}: {kind.__name__}, {count} x {profile}, {model}"
        self.facts = replace(rig.facts, simulated=False, permitted=("*",))
        knobs = {knob: [v for v in values if not is_default(knob, v, self.facts)] for knob, values in knobs.items()}
        self.study = replace(study, engine=Target(command=command), knobs=knobs | {UNSEEN: ["FLASHINFER"]})
        flag = draw.choice([knob for knob in knobs if ENGINE.owns(knob)])
        own = [(UNSEEN, "FLASHINFER"), (flag, draw.choice(knobs[flag]))]
        self._effects = {pair: 1 + draw.uniform(-UNSEEN_EFFECT, UNSEEN_EFFECT) for pair in own}
        # A change to the study, or to what the simulator makes of its baseline, gives a new table.
        digest = hashlib.sha256(msgspec.json.encode([self.study, _simulate(rig, study, {})]))
        self.path = CACHE / f"{seed}-{digest.hexdigest()[:12]}.json"
        if not self.path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            distinct = {self._key(settings): without(settings, UNSEEN) for settings in self.grid()}
            self.path.write_text(json.dumps({key: _simulate(rig, study, one) for key, one in distinct.items()}))
        self._rows = json.loads(self.path.read_text())
        self._baseline, self.medians = self({}), _simulate(rig, study, {}, "p50")
        self.gain = max(map(self._gain, self.grid()))

    def grid(self):
        for values in itertools.product(*([DEFAULT, *values] for values in self.study.knobs.values())):
            yield without_defaults(dict(zip(self.study.knobs, values, strict=True)))

    def modelled(self, settings):
        return self._rows[self._key(settings)]

    def __call__(self, settings):
        row = self.modelled(settings)
        for (knob, chosen), factor in self._effects.items():
            if settings.get(knob) == chosen and "energy" in row:
                row = {name: seen * factor if name == "throughput" else seen / factor for name, seen in row.items()}
        return row

    def near_best(self, settings):
        """Whether they truly keep the limits, and lie within 3% of the best that do."""
        return (1 + self._gain(settings)) * (1 + WITHIN) >= 1 + self.gain

    def _gain(self, settings):
        row, base, tolerance = self(settings), self._baseline, self.study.tolerance
        if "energy" not in row or row["throughput"] < base["throughput"] * (1 - tolerance):
            return -1
        if any(row[figure] > base[figure] * (1 + tolerance) for figure in base if "." in figure):
            return -1
        goal = self.study.goal.removesuffix("_p95")
        return (row[goal] / base[goal] if goal == "throughput" else base[goal] / row[goal]) - 1

    def _key(self, settings):
        return settings_key(without(settings, UNSEEN, *inert(settings, self.facts, self.study.workload)))


def _timed(study, draw):
    """Rates that suit the GPU and the model, and a window of about 60 requests, which keeps the tables cheap."""
    rig = SimulatedRig(study)
    rig.apply({})
    closed = {n: replace(k, rate=None, concurrency=k.concurrency or 4) for n, k in study.workload.items()}
    probe = summarize(rig.run(replace(study, workload=closed, duration_s=10, warmup_s=2).load))
    served = {name: part.requests.ok / part.duration_s for name, part in probe.classes.items()}
    share = draw.uniform(0.5, 1.0)
    workload = {n: replace(k, rate=round(share * served[n], 2)) if k.rate else k for n, k in study.workload.items()}
    duration_s = round(60 / sum(kind.rate or served[name] for name, kind in workload.items()), 1)
    return replace(study, workload=workload, duration_s=duration_s, warmup_s=round(duration_s / 4, 1))


def _other(fit, draw):
    def drawn(name, usual):
        other = usual * draw.lognormvariate(0, HOST_SD if name.startswith(("host", "launch", "api")) else GPU_SD)
        return min(other, 0.95) if usual < 0.95 and not name.endswith(("_us", "_pj", "curve")) else other

    return replace(fit, **{name: drawn(name, usual) for name, usual in asdict(fit).items() if usual != 1})


def _simulate(rig, study, settings, percentile="p95"):
    try:
        rig.apply(settings)
        summary = summarize(rig.run(study.load))
    except Crashed as crash:
        return {"refuses": str(crash)}
    row = {metric.name: metric.value(summary) for metric in (ENERGY, THROUGHPUT)}
    for name, metric in itertools.product(study.workload, ("ttft", "tpot", "e2e")):
        row[f"{name}.{metric}"] = Metric(metric, percentile, name).value(summary)
    return row if all(row.values()) and not summary.requests.failed else {"dies": "It did not serve every class."}
