"""Whether `improved` still holds under lasting traffic, on generated simulated studies.

    python -m benchmarks.steady_state --studies 200

A study has replies of 50 to 10,000 tokens, one to three classes, a load from light to near saturation, and each GPU
profile in turn. It gives no duration and no warm-up. After `improved`, both sides are replayed with a new seed for 20
times the longest reply. The verdict holds if the replay's gain is at least the low end of the interval, and if no limit
is broken beyond the replay's own sampling noise.
"""

import argparse
import math
import random
import tempfile
import time
import traceback
from collections import Counter

import numpy as np
from msgspec.structs import replace

from perwatt import api
from perwatt.analysis.latency import SHARES, latencies, latency_s, measured
from perwatt.analysis.score import lead, to_share
from perwatt.analysis.summary import summarize
from perwatt.hardware.gpus import find_profile, profile_names
from perwatt.records.metric import Metric
from perwatt.rigs.simulated import SimulatedRig
from perwatt.study.file import study_of
from perwatt.tune.limits import limits_of

SHORTEST_REPLY, LONGEST_REPLY = 50, 10_000
REPLAY_REPLIES, REPLAY_WARMUP_REPLIES, SHORTEST_REPLAY_S = 20, 3, 600
BLOCKS, RESAMPLES = 10, 400
REPLAY_SEED = 10_000  # beyond any that a proof uses


def log_uniform(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def request_class(rng):
    reply = log_uniform(rng, SHORTEST_REPLY, LONGEST_REPLY)
    spread = {"distribution": "lognormal", "mean": reply, "stddev": rng.choice([0.3, 1]) * reply}
    varied = spread | {"min": SHORTEST_REPLY, "max": LONGEST_REPLY}
    return {"prompt_tokens": log_uniform(rng, 100, 8000), "output_tokens": rng.choice([reply, varied])}


def saturated(engine, classes, shares, slots):
    """The summary of a burst of this mix that keeps every slot full."""
    burst = {
        name: each | {"rate": 1000 * shares[name], "requests": math.ceil(8 * slots * shares[name])}
        for name, each in classes.items()
    }
    study = study_of({"engine": engine, "workload": burst, "warmup": 0})
    return summarize(play(study, {}, study.load))


def generated(seed, catalogue=False):
    """A study as a user would write it. Few slots and few knobs keep it cheap, unless the `catalogue` picks knobs."""
    rng, gpus = random.Random(seed), profile_names()
    gpu, slots = gpus[seed % len(gpus)], rng.choice([8, 16, 32])
    model = "Qwen/Qwen3-8B" if find_profile(gpu).memory_bytes > 40e9 else "Qwen/Qwen3-4B"
    engine = {"simulate": gpu, "command": f"vllm serve {model} --max-model-len 20000 --max-num-seqs {slots}"}
    classes = {name: request_class(rng) for name in "abc"[: rng.randint(1, 3)]}
    weights = {name: rng.uniform(1, 5) for name in classes}
    shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
    full = saturated(engine, classes, shares, slots)
    rate = rng.choice([0.1, 0.3, 0.5, 0.7, 0.9]) * full.requests.ok / full.duration_s
    workload = {name: each | {"rate": float(f"{rate * shares[name]:.3g}")} for name, each in classes.items()}
    study = {"engine": engine, "workload": workload, "seed": seed}
    clocks = [round(share * SimulatedRig(study_of(study)).facts.gpus[0].max_sm_clock_mhz) for share in (0.8, 0.6)]
    kind = rng.choice(["flat", "tolerant", "tolerant", "slo", "slo", "slo", "latency"])
    if kind == "slo":
        slo = {"ttft_p95": f"{rng.choice([2, 10, 60])}s", "tpot_p95": f"{rng.uniform(1.2, 3) * full.tpot_s.p50:.4f}s"}
        study["workload"] = {name: each | {"slo": slo | {"e2e_p95": "none"}} for name, each in workload.items()}
        knobs = rng.choice([{"pace.tpot": ["auto"]}, {"gpu.clock": clocks}])
    elif kind == "latency":
        study |= {"goal": "a.ttft_p95", "tolerance": "57%"}
        knobs = {"engine.max-num-seqs": [2 * slots], "engine.long-prefill-token-threshold": [512]}
    else:
        study["tolerance"] = "10%" if kind == "flat" else "50%"
        knobs = rng.choice([{"pace.tpot": ["auto"]}, {"gpu.clock": clocks}])
    return study if catalogue else study | {"knobs": knobs}


def play(study, settings, load):
    rig = SimulatedRig(study)
    rig.apply(settings)
    return rig.run(load)


def replayed(study, result):
    """Both sides' runs. They are made again for longer if one of their own replies is longer than any before."""
    longest_s = max(trial.summary.e2e_s.max for trial in (result.baseline, result.best))
    while True:
        duration_s = max(1.25 * REPLAY_REPLIES * longest_s, SHORTEST_REPLAY_S)
        timed = replace(study.load, duration_s=duration_s, warmup_s=REPLAY_WARMUP_REPLIES * longest_s)
        runs = [play(study, side, replace(timed, seed=REPLAY_SEED + study.seed)) for side in ({}, result.best.settings)]
        # Time in a queue is left out, since an overloaded side's would grow with every replay.
        served_s = [r.last_token_s - r.first_token_s for run in runs for r in run.requests if r.status == "ok"]
        if REPLAY_REPLIES * (longest_s := max(served_s)) <= duration_s:
            return runs


def clearly_broken(limit, before, after):
    """Whether a latency is past its limit in 97.5% of resamples. Neighbours share a queue, so blocks are drawn."""
    metric, rng, sides = limit.metric, np.random.default_rng(0), []
    for run in (before, after):
        requests = [r for r in measured(run, metric.request_class) if latency_s(r, metric.quantity) is not None]
        block_of = np.array([(r.scheduled_s - run.window_start_s) * BLOCKS // run.load.duration_s for r in requests])
        values = latencies(requests, metric.quantity)
        sides.append([values[block_of == block] for block in range(BLOCKS)])
    past = 0
    for drawn in rng.integers(BLOCKS, size=(RESAMPLES, BLOCKS)):
        base, own = (np.quantile(np.concatenate([side[n] for n in drawn]), SHARES[metric.statistic]) for side in sides)
        past += own > (limit.slo_s or (1 + limit.tolerance) * base)
    return past >= 0.975 * RESAMPLES


def judged(study, result):
    """`holds`, `holds within noise` or `wrong`, and what the replay showed."""
    before, after = replayed(study, result)
    summaries, goal = (summarize(before), summarize(after)), Metric.parse(result.goal)
    gain = to_share(goal, lead(goal, *summaries))
    lines = [f"{result.gain.estimate:.1%} (at least {result.gain.low:.1%}) in the proof, {gain:.1%} in the replay"]
    broken = [limit for limit in limits_of(study) if limit.broken(summaries[1], summaries[0])]
    for limit in broken:
        values = " -> ".join(f"{limit.metric.value(summary):.3g}" for summary in summaries)
        lines.append(f"{limit.metric} {values}, limit {limit.slo_s or f'{limit.tolerance:.0%}'}")
    wrong = any(not limit.metric.is_latency or clearly_broken(limit, before, after) for limit in broken)
    return "wrong" if wrong or gain < result.gain.low else "holds within noise" if broken else "holds", "; ".join(lines)


def outcome(seed, catalogue=False):
    """What the replay makes of `improved`, or else the verdict. Then a line on it."""
    given = generated(seed, catalogue)
    with tempfile.TemporaryDirectory() as folder:
        result = api.tune(given, out=folder)
    if result.verdict != "improved":
        return result.verdict, result.reason
    verdict, line = judged(study_of(given), result)
    return verdict, f"{result.best.settings}: {line}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--catalogue", action="store_true", help="name no knobs, which takes several times as long")
    args, counts = parser.parse_args(), Counter()
    for seed in range(args.first_seed, args.first_seed + args.studies):
        began_s = time.process_time()
        try:
            verdict, line = outcome(seed, args.catalogue)
        except Exception:
            verdict, line = "traceback", traceback.format_exc()
        counts[verdict] += 1
        print(f"{seed} {verdict} ({time.process_time() - began_s:.1f} CPU-s): {line}", flush=True)
    held = counts["holds"] + counts["holds within noise"]
    print(f"{dict(counts)}. {held} of {held + counts['wrong']} `improved` hold (target 95%, and no traceback).")


if __name__ == "__main__":
    main()
