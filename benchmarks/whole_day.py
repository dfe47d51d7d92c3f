"""Five made-up days: what `tune` saves, and whether its recipe survives a replay of the whole day.

    python -m benchmarks.whole_day AzureLLMInferenceTrace_conv.csv --folder days [--only burst] [--replay]

All is simulated: Qwen3-8B on one H100, with the trace's lengths. What the folder already holds is not made again.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from perwatt import api
from perwatt.analysis.intervals import percentile_bounds
from perwatt.analysis.latency import latencies, measured
from perwatt.analysis.summary import summarize
from perwatt.results.journal import Began, Journal
from perwatt.rigs.simulated import SimulatedRig
from perwatt.study.file import study_of
from perwatt.tune.day import mean_power_w
from perwatt.tune.limits import limits_of
from perwatt.workload.levels import load_at, stretched
from perwatt.workload.timing import with_timing
from perwatt.workload.trace import read_trace

DAY_S, HOUR_S, STRETCH_S = 86400, 3600, 600
CHAT = {"ttft_p95": "1s", "tpot_p95": "50ms", "e2e_p95": "60s"}
SLOS = {"main": CHAT, "batch": {"ttft_p95": "5s", "tpot_p95": "100ms", "e2e_p95": "none"}}
CLOCKS = range(1980, 600, -195)


def wave(low, high):
    return lambda hours: low + (high - low) * np.sin(np.pi * hours / 24) ** 4


def between(start, end, rate):
    return lambda hours: np.where((hours >= start) & (hours < end), rate, 0.0)


# For each class, its parts: the rate at each hour, and a prompt length in place of the trace's.
DAYS = {
    "smooth": {"main": [(wave(1, 18), None)]},
    "burst": {"main": [(wave(1, 3), None), (between(15, 15 + 1 / 6, 14), None)]},
    "long-nights": {"main": [(wave(0.2, 8), None), (between(1, 5, 0.25), 10_000)]},
    "idle-nights": {"main": [(lambda hours: wave(0.05, 10)(hours) * between(7, 21, 1)(hours), None)]},
    "two-classes": {"main": [(wave(0.3, 8), None)], "batch": [(between(1, 4, 3), 3000)]},
}


def write_trace(path, parts, lengths, seed):
    random, rows = np.random.default_rng(seed), []
    for rate, prompt in parts:
        top = rate(np.arange(DAY_S) / HOUR_S).max()
        times = random.uniform(0, DAY_S, random.poisson(top * DAY_S))
        times = times[random.random(len(times)) * top < rate(times / HOUR_S)]
        drawn = random.integers(len(lengths), size=len(times))
        prompts = random.integers(prompt // 2, prompt * 3 // 2, len(times)) if prompt else lengths.prompt_tokens[drawn]
        rows.append(np.column_stack([times, prompts, lengths.output_tokens[drawn]]))
    if path.stem.endswith("main"):  # A request at each midnight makes the trace a whole day long.
        rows.append([[0, 100, 100], [DAY_S - 1, 100, 100]])
    table = np.concatenate(rows)
    header = "timestamp,prompt_tokens,output_tokens"
    np.savetxt(path, table[table[:, 0].argsort()], "%.3f,%d,%d", header=header, comments="")


def study_for(name, folder, lengths, *, slo, root):
    workload = {}
    for place, (kind, parts) in enumerate(DAYS[name].items()):
        if not (path := folder / f"{name}-{kind}.csv").exists():
            write_trace(path, parts, lengths, [list(DAYS).index(name), place])
        workload[kind] = {"trace": str(path), "slo": SLOS[kind] if slo else {}}
    engine = {"simulate": "h100-sxm", "model": "qwen3-8b"}
    return study_of({"engine": engine, "workload": workload, "gpu_control": root})


def play(study, settings, load):
    rig = SimulatedRig(study)
    rig.apply(settings)
    return rig.run(load)


def missed(study, requests):
    """The SLOs that these requests miss, each with whether it is by more than their sampling noise."""
    found = {}
    for name, kind in study.workload.items():
        for figure, limit_s in kind.limits.items():
            samples = latencies([request for request in requests if request.class_name == name], figure.split("_")[0])
            if samples.size and np.percentile(samples, 95) > limit_s:
                found[f"{name}.{figure}"] = percentile_bounds(samples.tolist(), 0.95)[0] > limit_s
    return found


def replay(study, settings):
    """Two hours at a time, to bound the memory. Each part begins ten minutes early, so that queues carry over."""
    joules, misses = 0.0, {}
    for start_s in range(0, DAY_S, 2 * HOUR_S):
        early_s = min(start_s, STRETCH_S)
        load = stretched(replace(study.load, warmup_s=0.0), start_s - early_s, 2 * HOUR_S + early_s)
        run = play(study, settings, load)
        joules += summarize(replace(run, requests=[], window_start_s=early_s)).energy.joules
        stretches = {}
        for request in measured(run):
            stretches.setdefault(start_s - early_s + request.scheduled_s // STRETCH_S * STRETCH_S, []).append(request)
        misses |= {at_s: over for at_s, own in stretches.items() if at_s >= start_s and (over := missed(study, own))}
    return joules / 3.6e6, misses


def check_replay(study, result):
    """The baseline is replayed only where the recipe misses an SLO."""
    kwh, misses = replay(study, result.best.settings)
    own = []
    for at_s, over in misses.items():
        load = stretched(replace(study.load, warmup_s=30.0), at_s, STRETCH_S)
        already = missed(study, measured(play(study, {}, load)))
        own += [sure for figure, sure in over.items() if figure not in already]
    return (
        f"replayed {kwh:.2f} kWh, predicted {result.per_day.best_kwh:.2f} ({result.per_day.best_kwh / kwh - 1:+.1%}); "
        f"of 144 stretches, {len(misses)} miss an SLO; {len(own)} misses are the recipe's, {sum(own)} beyond noise"
    )


def clock_by_level(study, result, folder):
    """The share of the baseline's energy that the best clock for each level saves over the best fixed one."""
    began = Journal(folder).all(Began)[0]
    load = with_timing(study.load, began.timing) if began.timing else study.load
    power_w = {}
    for level in began.day.levels:
        before = summarize(play(study, {}, load_at(load, level)))
        for clock in CLOCKS:
            after = summarize(play(study, result.best.settings | {"gpu.clock": clock}, load_at(load, level)))
            if clock != CLOCKS[0] and any(limit.broken(after, before) for limit in limits_of(study)):
                break
            power_w.setdefault(level.name, {})[clock] = level.share_of_time * after.energy.mean_power_w
    fixed = min(sum(own.get(clock, math.inf) for own in power_w.values()) for clock in CLOCKS)
    each = sum(min(own.values()) for own in power_w.values())
    return (fixed - each) / mean_power_w(began.day, {level.name: level.baseline for level in result.levels})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("azure_trace")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=DAYS, default=list(DAYS))
    parser.add_argument("--replay", action="store_true", help="only the study with SLOs and root, and replay its day")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    lengths = read_trace(args.azure_trace)
    for name in args.only:
        for slo, root in (
            [(True, True)] if args.replay else [(False, False), (False, True), (True, False), (True, True)]
        ):
            study = study_for(name, args.folder.resolve(), lengths, slo=slo, root=root)
            result = api.tune(study, out=(out := args.folder / f"{name}-{'slo' if slo else 'flat'}-root-{root}"))
            line = (
                f"{out.name}: {result.verdict}, {result.gain.estimate if result.gain else 0:.1%} {result.best.settings}"
            )
            if args.replay:
                line += f"\n  {check_replay(study, result)}"
            elif root:
                line += f"; a clock for each level adds {100 * clock_by_level(study, result, out):.1f} points"
            print(line, flush=True)


if __name__ == "__main__":
    main()
