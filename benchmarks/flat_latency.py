"""What `tune` saves at flat latency, with no SLO and no knob named. Everything here is simulated.

    python -m benchmarks.flat_latency day --folder /tmp/flat [--acceptance 70%] [--replay]
    python -m benchmarks.flat_latency models --folder /tmp/flat [--acceptance 70%]
    python -m benchmarks.flat_latency noisy --folder /tmp/flat [--seeds 10]

`day` tunes the demo's Compose file and day on an H200: with the same weights, with --quantize, and with root as well.
With --replay it then plays all 24 hours under the baseline and under each recipe. `models` tunes other models and GPUs
at a steady rate. `noisy` charges the study as a real rig would: 120 s a start, the time of the output gate, and 3%
of noise on every figure of every run. The simulator does not guide that search.

What the folder already holds is not made again.
"""

import argparse
import math
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from perwatt import api
from perwatt.analysis.latency import latencies, measured
from perwatt.analysis.summary import summarize
from perwatt.records.errors import OutOfTime
from perwatt.records.fidelity import Continuation
from perwatt.records.settings import format_settings
from perwatt.results.journal import Began, Journal
from perwatt.rigs.simulated import SimulatedRig
from perwatt.study.file import study_of
from perwatt.tune.catalogue.draft_heads import known_head
from perwatt.tune.tuner import Tuner
from perwatt.workload.levels import stretched
from tests.tune.scripted_rig import PROSE

EXAMPLES = Path(__file__).parents[1] / "examples"
CONSENTS = {"same-weights": {}, "quantize": {"quantize": True}, "root": {"quantize": True, "gpu_control": True}}
CHAT = {
    "prompt_tokens": {"distribution": "lognormal", "mean": 700, "stddev": 500, "max": 4000},
    "output_tokens": {"distribution": "lognormal", "mean": 250, "stddev": 120, "max": 1000},
}
MODELS = {  # the GPUs, the command, and the requests a second
    "qwen3.6-27b": ("h100-sxm", "Qwen/Qwen3.6-27B --max-model-len 16384 --max-num-seqs 64", 1),
    "llama-3.1-8b": ("l40s", "meta-llama/Llama-3.1-8B-Instruct --max-model-len 16384", 1),
    "llama-3.3-70b": ("h100-sxm:4", "meta-llama/Llama-3.3-70B-Instruct -tp 4 --max-model-len 16384", 2),
    "gpt-oss-20b": ("h100-sxm", "openai/gpt-oss-20b --max-model-len 16384", 4),
}
DAY_S, PART_S, LEAD_S = 86_400, 3600, 60
TAILS = ("ttft", "tpot", "e2e")
START_S, NOISE = 120.0, 0.03


def day_study(folder, acceptance, **more):
    if not (trace := folder / "day.csv").exists():
        trace.write_bytes(subprocess.check_output([sys.executable, EXAMPLES / "make_day.py"]))
    engine = {"from": str(EXAMPLES / "compose.yaml"), "simulate": "h200"}
    workload = {"main": {"trace": str(trace), "acceptance": acceptance}}
    return study_of({"engine": engine, "workload": workload, "gpu_control": False} | more)


def steady_study(name, acceptance, **more):
    gpus, command, rate = MODELS[name]
    engine = {"simulate": gpus, "command": f"vllm serve {command}"}
    workload = {"chat": CHAT | {"rate": rate, "acceptance": acceptance}}
    return study_of({"engine": engine, "workload": workload, "gpu_control": False, "duration": "3m"} | more)


def outcome(result):
    gain = f"{result.gain.estimate:.1%} ({result.gain.low:.0%} to {result.gain.high:.0%})" if result.gain else "no gain"
    capacity = result.capacity and f", capacity x{result.capacity.best_per_s / result.capacity.baseline_per_s:.2f}"
    return f"{result.verdict}, {gain}{capacity or ''}: {format_settings(result.best.settings)}"


def replay(study, settings, day):
    """The day's kWh, and the p95s of all the requests that arrived at each level. An hour is played at a time."""
    rig, joules, samples = SimulatedRig(study), 0.0, defaultdict(list)
    rig.apply(settings)
    for start_s in range(0, DAY_S, PART_S):
        lead_s = min(start_s, LEAD_S)
        run = rig.run(stretched(replace(study.load, warmup_s=0.0), start_s - lead_s, PART_S + lead_s))
        joules += summarize(replace(run, requests=[], window_start_s=lead_s)).energy.joules
        by_level = defaultdict(list)
        for request in measured(run):
            if (at_s := start_s - lead_s + request.scheduled_s) >= start_s:
                step = min(int(at_s / day.timeline.step_s), len(day.timeline.levels) - 1)
                by_level[day.timeline.levels[step]].append(request)
        for level, requests in by_level.items():
            for tail in TAILS:
                samples[level, tail] += latencies(requests, tail).tolist()
    return joules / 3.6e6, {key: np.percentile(values, 95) for key, values in samples.items()}


def day(args):
    baseline = None
    for name, consent in CONSENTS.items():
        study = day_study(args.folder, args.acceptance, **consent)
        result = api.tune(study, out=(out := args.folder / f"day-{name}-{args.acceptance}"))
        print(f"{name}: {outcome(result)}", flush=True)
        if args.replay:
            levels = Journal(out).all(Began)[0].day
            kwh_before, before = baseline = baseline or replay(study, {}, levels)
            kwh, after = replay(study, result.best.settings, levels)
            print(f"  replayed: {kwh_before:.2f} -> {kwh:.2f} kWh, {1 - kwh / kwh_before:.1%} less. The p95s:")
            for level in dict.fromkeys(level for level, _ in before):
                changes = (f"{tail} {after[level, tail] / before[level, tail] - 1:+.1%}" for tail in TAILS)
                print(f"    {level}: {', '.join(changes)}", flush=True)


def models(args):
    for model in args.only or MODELS:
        for name, consent in CONSENTS.items():
            study = steady_study(model, args.acceptance, **consent)
            result = api.tune(study, out=args.folder / f"{model}-{name}-{args.acceptance}")
            print(f"{model} on {study.engine.simulate}, {name}: {outcome(result)}", flush=True)


class NoisyRig(SimulatedRig):
    """It passes for a real rig, with a GPU that the simulator has no profile of. Its text is always sound."""

    def __init__(self, study, seed):
        super().__init__(study)
        self._random, self._waited_s, self._until_s = random.Random(seed), 0.0, math.inf
        gpus = [replace(gpu, name="Unknown") for gpu in self.facts.gpus]
        self.facts = replace(self.facts, simulated=False, makes_text=True, gpus=gpus, gain_errors={}, restart_s=START_S)
        self._tpot_s = 0.0

    def now_s(self):
        return super().now_s() + self._waited_s

    def set_deadline(self, at_s):
        self._until_s = math.inf if at_s is None else at_s
        super().set_deadline(self._until_s - self._waited_s)

    def apply(self, settings, **how):
        began_s = self.now_s()
        super().apply(settings, **how)
        if took_s := self.now_s() - began_s:
            self._wait(START_S - took_s)

    def generate(self, conversations, fields):
        self._wait(fields["max_tokens"] * self._tpot_s)
        return [PROSE if "ignore_eos" in fields else chat[-1]["content"] for chat in conversations]

    def continuations(self, prompts, tokens):
        self._wait(max(tokens) * self._tpot_s)
        return [Continuation([0], [1] * count, [{1: math.log(0.5), 2: math.log(0.5)}] * count) for count in tokens]

    def _wait(self, seconds):
        self._waited_s += seconds
        self.set_deadline(self._until_s)
        if self.now_s() > self._until_s:
            raise OutOfTime

    def run(self, load, watch=None):
        run = super().run(load, watch)
        self._tpot_s = self._tpot_s or 2 * summarize(run).tpot_s.p50  # The gate sends large batches.
        ttft, tpot, power = (self._random.lognormvariate(0, NOISE) for _ in range(3))
        for request in run.requests:
            if request.status == "ok":
                decoding_s = request.last_token_s - request.first_token_s
                request.first_token_s = request.scheduled_s + ttft * (request.first_token_s - request.scheduled_s)
                request.last_token_s = request.ended_s = request.first_token_s + tpot * decoding_s

        def scaled(sample):
            return replace(sample, power_w=sample.power_w * power, energy_j=sample.energy_j * power)

        gpus = [replace(gpu, samples=list(map(scaled, gpu.samples))) for gpu in run.gpus]
        return replace(run, gpus=gpus, simulated=False)


def noisy(args):
    studies = {
        "day": lambda seed: day_study(args.folder, args.acceptance, seed=seed, draft=known_head("qwen3-8b")),
        "steady": lambda seed: steady_study("qwen3.6-27b", args.acceptance, seed=seed, duration="60s"),
    }
    for name in args.only or studies:
        found = 0
        for seed in range(args.first_seed, args.first_seed + args.seeds):
            (out := args.folder / f"noisy-{name}-{seed}-{args.acceptance}").mkdir(exist_ok=True)
            result = Tuner(study := studies[name](seed), NoisyRig(study, seed), out).run()
            found += {"engine.speculative-config", "pace.tpot"} <= result.best.settings.keys()
            print(f"{name}, seed {seed}, {result.spent_s / 60:.0f} min: {outcome(result)}", flush=True)
        print(f"{name}: speculation with a pace was found and proved in {found} of {args.seeds} seeds.")


def main():
    parts = {part.__name__: part for part in (day, models, noisy)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--folder", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--acceptance", help="the mean chance that a draft is right; by default, the simulator's")
    parser.add_argument("--replay", action="store_true")
    parser.add_argument("--only", nargs="+", help="some of the models, or `day` or `steady` for the noisy part")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0, help="the search was developed on those from 100")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    parts[args.part](args)


if __name__ == "__main__":
    main()
