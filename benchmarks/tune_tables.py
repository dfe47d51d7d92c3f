"""Four simulated studies, and for each a table of every setting's figures. Tables are kept in ~/.cache/perwatt."""

import hashlib
import itertools
import json
from pathlib import Path

import msgspec

from perwatt.analysis.merit import value
from perwatt.analysis.summary import summarize
from perwatt.knobs.catalogue.rules import inert
from perwatt.records.errors import Crashed
from perwatt.records.load import Distribution, RequestClass
from perwatt.records.settings import DEFAULT, settings_key, without_defaults
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig

CACHE = Path("~/.cache/perwatt/tables").expanduser()
STEP, SEQS = "engine.max-num-batched-tokens", "engine.max-num-seqs"
THRESHOLD = "engine.long-prefill-token-threshold"


def varied(mean):
    return Distribution(distribution="lognormal", mean=mean, stddev=mean / 2, max=4 * mean)


def studies(azure_trace):
    assistant = "vllm serve qwen3-8b --max-model-len auto --max-num-batched-tokens 2048"
    batch_job = "vllm serve qwen2.5-0.5b --data-parallel-size 8 --api-server-count 1 --max-num-seqs 1024"
    return {
        "h100-azure": Study(
            engine=Target(simulate="h100-sxm", model="llama-3.1-8b"),
            workload={"main": RequestClass(trace=str(azure_trace), speedup=2)},
            goal="energy",
            duration_s=30,
            knobs={
                "gpu.clock": [1785, 1590, 1395, 1185, 990, 795],
                "gpu.power-limit": [600, 500, 400, 300],
                STEP: [1024, 2048, 4096, 16384],
                SEQS: [16, 32, 128],
                THRESHOLD: [256, 512],
            },
        ),
        "a10-layouts": Study(
            engine=Target(simulate="a10:2", model="qwen2.5-7b"),
            workload={"main": RequestClass(concurrency=8, prompt_tokens=varied(1000), output_tokens=varied(200))},
            goal="energy",
            duration_s=120,
            knobs={
                "layout.tensor-parallel": [1],
                "layout.replicas": [2, 4],
                "gpu.clock": [1530, 1350, 1185, 1020, 840, 675],
                "gpu.power-limit": [135, 120, 110, 100],
                STEP: [256, 512, 1024, 4096],
                SEQS: [4, 8],
            },
        ),
        "gb10-chats": Study(
            engine=Target(simulate="gb10", command=tuple(assistant.split())),
            workload={
                "docs": RequestClass(concurrency=6, prompt_tokens=varied(8000), output_tokens=varied(100)),
                "chat": RequestClass(rate=0.3, prompt_tokens=varied(200), output_tokens=varied(100)),
            },
            goal="chat.ttft_p95",
            tolerance=0.5,
            duration_s=300,
            knobs={
                STEP: [256, 512, 1024, 4096, 8192],
                THRESHOLD: [64, 128, 256, 512, 1024],
                SEQS: [4, 8, 16, 32],
                "engine.scheduling-policy": ["priority"],
                "client.chat.priority": ["high"],
                "client.docs.priority": ["low"],
                "router.policy": ["length"],
                "gpu.clock": [2100],
            },
        ),
        "h100x8-batch": Study(
            engine=Target(simulate="h100-sxm:8", command=tuple(batch_job.split())),
            workload={"main": RequestClass(concurrency=256, prompt_tokens=varied(500), output_tokens=varied(300))},
            goal="throughput",
            tolerance=3.0,
            duration_s=1,
            warmup_s=1,
            knobs={
                "engine.api-server-count": [2, 4, 8, 16],
                "engine.stream-interval": [4, 16],
                "engine.async-scheduling": [False],
                "engine.data-parallel-size": [4],
                "client.main.concurrency": [512, 1024, 2048],
                SEQS: [64, 256],
                STEP: [1024, 32768],
            },
        ),
    }


class Table:
    """Settings to figures, in the words of the scripted rig."""

    def __init__(self, name, study):
        rig = SimulatedRig(study)
        self.study, self.facts = study, rig.facts
        # A change to the study, or to what the simulator makes of its baseline, gives a new table.
        digest = hashlib.sha256(msgspec.json.encode([study, _simulate(rig, study, {})]))
        path = CACHE / f"{name}-{digest.hexdigest()[:12]}.json"
        if not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            distinct = {self._key(settings): settings for settings in self.grid()}
            path.write_text(json.dumps({key: _simulate(rig, study, settings) for key, settings in distinct.items()}))
        self.rows = json.loads(path.read_text())

    def grid(self):
        for values in itertools.product(*([DEFAULT, *values] for values in self.study.knobs.values())):
            yield without_defaults(dict(zip(self.study.knobs, values, strict=True)))

    def __call__(self, settings):
        return self.rows[self._key(settings)]

    def _key(self, settings):
        idle = inert(settings, self.facts, self.study.workload)
        return settings_key({knob: chosen for knob, chosen in settings.items() if knob not in idle})


def _simulate(rig, study, settings):
    try:
        rig.apply(settings)
        summary = summarize(rig.run(study.load))
    except Crashed as crash:
        return {"refuses": str(crash)}
    row = {figure: value(summary, figure) for figure in ("energy", "throughput")}
    for name, metric in itertools.product(study.workload, ("ttft", "tpot", "e2e")):
        row[f"{name}.{metric}"] = value(summary, f"{name}.{metric}_p95")
    return row if all(row.values()) and not summary.requests.failed else {"dies": "It did not serve every class."}
