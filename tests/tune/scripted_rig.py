"""A rig on a virtual clock whose figures come from a function of the settings, with noise of a known size."""

import math
import random
from pathlib import Path

from perwatt.knobs.families import restart_key, restart_part
from perwatt.knobs.pace import server_pace_s
from perwatt.records.errors import Crashed, OutOfTime
from perwatt.records.fidelity import Continuation
from perwatt.records.gpu import Gpu, GpuHistory, GpuSample
from perwatt.records.load import RequestClass
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import Progress, RequestRecord, Run
from perwatt.records.study import Study, Target
from perwatt.tune.tuner import Tuner

GPU = Gpu(uuid="GPU-0", name="Scripted", host="here", power_limit_w=400, max_power_limit_w=400, max_sm_clock_mhz=2000)
FACTS = RigFacts(
    engine="vllm",
    version="0.30.0",
    command=("vllm", "serve", "model"),
    priorities={"high": -1, "low": 1},
    gpus=[GPU],
    measures_energy=True,
    permitted=("*",),
)
USUAL = {"energy": 0.3, "throughput": 1000.0, "ttft": 0.2, "tpot": 0.02, "e2e": 3.0}
PROSE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()[:800])


def study_of(knobs, **fields):
    fields = {"workload": {"main": RequestClass(concurrency=8)}, "goal": "energy", "warmup_s": 0.0} | fields
    return Study(engine=Target(command=FACTS.command), knobs=knobs, **fields)


def tune(study, rig, folder):
    return Tuner(study, rig, folder).run()


class ScriptedRig:
    """`truth(settings)` gives what differs from USUAL.

    Its keys: `energy`, `throughput`, `[class.]ttft|tpot|e2e`; `failed` and `hung`, counts of each class's requests;
    `refuses` and `dies`, a crash's cause at the start and under load; `start_s`; `text`, every reply to the
    gate; `later_text`, those after the first turn; `garbage`, every measured reply; `kl`, the divergence.
    """

    def __init__(self, truth, *, noise=0.0, start_noise=0.0, start_s=120.0, seed=0, facts=FACTS, requests=20):
        self.facts, self.truth, self.requests = facts, truth, requests
        self.noise, self.start_noise, self.start_s = noise, start_noise, start_s
        self.random, self.clock_s, self.deadline_s = random.Random(seed), 0.0, math.inf
        self.settings, self.up, self.speed = {}, None, 1.0
        self.starts, self.runs, self.generated = [], [], []  # a run is (settings, seed, the number of its start)
        self.before_run = lambda: None

    def check(self, knob, values):
        pass

    def apply(self, settings, *, fresh_start=False, live_pace=False):
        self.settings, part = dict(settings), (restart_key(settings), live_pace or str(server_pace_s(settings)))
        if fresh_start or part != self.up:
            self.up = None
            self.starts.append(restart_part(settings))
            if not self._spend(self.truth(self.settings).get("start_s", self.start_s)):
                raise OutOfTime
            if cause := self.truth(self.settings).get("refuses"):
                raise Crashed(cause)
            self.up, self.speed = part, self.random.lognormvariate(0, self.start_noise)

    def run(self, load, watch=None):
        self.before_run()
        truth, window_s, share, cut = USUAL | self.truth(self.settings), load.duration_s, 0.0, False
        if cause := truth.get("dies"):
            self.up = None
            raise Crashed(cause)
        figures = {
            name: value * self.random.lognormvariate(0, self.noise) * self.speed ** (1 if name == "throughput" else -1)
            for name, value in truth.items()
            if name.rpartition(".")[2] in USUAL
        }
        while share < 1 and not cut:
            share += 0.25
            so_far = self._progress(load, truth, figures, share)
            cut = not self._spend(window_s / 4) or bool(watch and watch(so_far) and share < 1)
        self.runs.append((self.settings, load.seed, len(self.starts)))
        window_s *= share
        tokens = figures["throughput"] * window_s
        power_w = figures["energy"] * figures["throughput"]
        samples = [GpuSample(t_s=t, power_w=power_w, energy_j=power_w * t) for t in (0.0, window_s / 2, window_s)]
        return Run(
            load=load,
            window_start_s=0.0,
            window_end_s=window_s,
            requests=[r for name in load.classes for r in self._requests(load, name, truth, figures, tokens)],
            gpus=[GpuHistory(info=GPU, samples=samples)],
            cut_short=cut,
            simulated=self.facts.simulated,
        )

    def generate(self, conversations, fields):
        self.generated.append(self.settings)
        self._spend(5)
        truth = self.truth(self.settings)
        text = truth.get("text") or (truth.get("later_text") if len(conversations[0]) > 1 else None)
        # A prompt that is sent back holds whatever it asked to have recalled.
        return [text or (PROSE if "ignore_eos" in fields else chat[-1]["content"]) for chat in conversations]

    def continuations(self, prompts, tokens):
        """Each token has two outcomes, whose chances `kl` moves apart by that much. With None it gives none."""
        if (kl := self.truth(self.settings).get("kl", 0.0)) is None:
            return None
        chance = 0.5 + math.sqrt(1 - math.exp(-2 * kl)) / 2
        logprobs = {1: math.log(chance), 2: math.log(1 - chance)}
        return [Continuation([0], [1] * count, [logprobs] * count) for count in tokens]

    def now_s(self):
        return self.clock_s

    def set_deadline(self, at_s):
        self.deadline_s = math.inf if at_s is None else at_s

    def rest(self):
        self.up = None

    def close(self):
        pass

    def _spend(self, seconds):
        fits = self.clock_s + seconds <= self.deadline_s
        self.clock_s = min(self.clock_s + seconds, max(self.deadline_s, self.clock_s))
        return fits

    def _progress(self, load, truth, figures, share):
        count = round(self.requests * share)
        return Progress(
            elapsed_s=load.duration_s * share,
            share_done=share,
            requests_ok=count,
            requests_failed=round(truth.get("failed", 0) * share),
            output_tokens=figures["throughput"] * load.duration_s * share,
            ttft_s={name: [figures.get(f"{name}.ttft", figures["ttft"])] * count for name in load.classes},
        )

    def _requests(self, load, name, truth, figures, tokens):
        """All alike, so that each percentile is the scripted figure."""
        ttft, tpot, e2e = (figures.get(f"{name}.{metric}", figures[metric]) for metric in ("ttft", "tpot", "e2e"))
        e2e = max(e2e, ttft + tpot)
        failed, hung = truth.get("failed", 0), truth.get("hung", 0)
        common = {"class_name": name, "scheduled_s": 0.0, "sent_s": 0.0}
        ok = RequestRecord(
            **common,
            status="ok",
            first_token_s=ttft,
            last_token_s=e2e,
            ended_s=e2e,
            prompt_tokens=100,
            garbage=truth.get("garbage"),
            output_tokens=math.ceil((e2e - ttft) / tpot) + 1,
            first_chunk_tokens=math.ceil((e2e - ttft) / tpot) + 1 - (e2e - ttft) / tpot,
            window_tokens=tokens / len(load.classes) / max(1, self.requests - failed - hung),
        )
        return [
            *[ok] * (self.requests - failed - hung),
            *[RequestRecord(**common, status="failed", ended_s=0.01, error="HTTP 500")] * failed,
            *[RequestRecord(**common, status="unfinished", ended_s=load.duration_s)] * hung,
        ]
