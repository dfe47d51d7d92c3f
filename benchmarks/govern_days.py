"""The governor on the five days of `whole_day`, with no study, against fixed settings and a replay with none.

    python -m benchmarks.govern_days AzureLLMInferenceTrace_conv.csv --folder days [--only burst] [--mode slo flat]

All is simulated. A saving is of the governed blocks, against the same blocks of the replay, so it has no noise from the
holdout. Replays and rivals that the folder already holds are not run again. Each mode takes about five CPU-minutes.
"""

import argparse
import functools
import itertools
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.whole_day import CLOCKS, DAY_S, DAYS, STRETCH_S, study_for
from perwatt import api
from perwatt.govern.options import Options
from perwatt.govern.simulated import SimulatedGovernor
from perwatt.govern.tally import Tally
from perwatt.rigs.simulated import SimulatedRig
from perwatt.workload.levels import stretched
from perwatt.workload.trace import read_trace

FIGURES, TOLERANCE = ("ttft_p95", "tpot_p95", "e2e_p95"), 0.1
FINE_MHZ = 60
FEWEST_REQUESTS = 20  # in a stretch that has a p95


class Tails:
    """The p95s of each class in each ten-minute stretch."""

    def __init__(self, run, start_s=0):
        self._start_s, self._seen = start_s, defaultdict(list)
        run.ended = self._add

    def _add(self, record):
        if record.status == "ok":
            tpot_s = (record.last_token_s - record.first_token_s) / max(1, record.output_tokens - 1)
            stretch = int((self._start_s + record.scheduled_s) // STRETCH_S)
            self._seen[f"{stretch} {record.class_name}"] += (
                record.first_token_s - record.scheduled_s,
                tpot_s,
                record.last_token_s - record.scheduled_s,
            )

    def p95s(self):
        tables = {key: np.reshape(values, (-1, 3)) for key, values in self._seen.items()}
        return {key: [len(table), *np.percentile(table, 95, axis=0)] for key, table in tables.items()}


def rows_of(request_class):
    return np.loadtxt(request_class.trace, delimiter=",", skiprows=1)


def shortened(study, times):
    """With only the first part of each stretch, so that the load has the same levels and moves faster."""
    if times == 1:
        return study
    workload = {}
    for name, each in study.workload.items():
        rows, path = rows_of(each), Path(each.trace).with_suffix(f".{times}.csv")
        rows = rows[rows[:, 0] % STRETCH_S < STRETCH_S / times]
        rows[:, 0] = rows[:, 0] // STRETCH_S * STRETCH_S / times + rows[:, 0] % STRETCH_S
        rows = np.vstack([rows, [DAY_S / times - 1, 100, 100]]) if name == "main" else rows
        np.savetxt(path, rows, "%.3f,%d,%d", header="timestamp,prompt_tokens,output_tokens", comments="")
        workload[name] = replace(each, trace=str(path))
    return replace(study, workload=workload)


def cached(path, make):
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def replay(study, settings, first, stretches):
    early_s = 30 if first else 0
    start_s, length_s = first * STRETCH_S - early_s, stretches * STRETCH_S + early_s
    rig = SimulatedRig(study)
    rig.apply(settings)
    load = replace(study.load, warmup_s=0.0)
    run = rig.steered(stretched(load, start_s, length_s) if first else load)
    tails, joules = Tails(run, start_s), []
    for stretch in range(stretches + 1):
        run.run_until(early_s + stretch * STRETCH_S)
        joules.append(run.joules)
    run.run_until(length_s + 60)
    p95s = {key: own for key, own in tails.p95s().items() if int(key.split()[0]) >= first}
    return {"joules": np.diff(joules).tolist(), "p95s": p95s}


def overruns(study, p95s, baseline):
    """For each stretch that met its limits at baseline: the p95 that is furthest past its limit, as a ratio to it."""
    ratios = {}
    for key, (requests, *own) in p95s.items():
        slo, before = study.workload[key.split()[1]].slo, baseline["p95s"][key][1:]
        limits = [slo.get(name, (1 + TOLERANCE) * each) or np.inf for name, each in zip(FIGURES, before, strict=True)]
        if (slo or requests >= FEWEST_REQUESTS) and max(np.divide(before, limits)) <= 1:
            ratios[key] = max(np.divide(own, limits))
    return ratios


def best_fixed_clocks(study):
    """The lowest that keep latency flat in one stretch in twelve and in the busiest: of `whole_day`'s, and of any."""
    sampled = range(6, 144, 12)
    busiest = np.bincount((rows_of(study.workload["main"])[:, 0] // STRETCH_S).astype(int)).argmax()
    before = {first: replay(study, {}, first, 1) for first in (int(busiest), *sampled)}

    @functools.cache
    def tried(clock):
        runs = {}
        for first, baseline in before.items():
            runs[first] = replay(study, {"gpu.clock": clock}, first, 1)
            if max(overruns(study, runs[first]["p95s"], baseline).values(), default=0) > 1:
                return None
        return 1 - sum(runs[at]["joules"][0] for at in sampled) / sum(before[at]["joules"][0] for at in sampled)

    def lowest(clocks):
        passing = list(itertools.takewhile(tried, clocks))
        return passing[-1] if passing else None

    coarse = CLOCKS[2] if tried(CLOCKS[2]) else lowest(CLOCKS[1:2])
    coarse = lowest(CLOCKS[3:]) or coarse if coarse == CLOCKS[2] else coarse
    fine = lowest(range((coarse or CLOCKS[0]) - FINE_MHZ, (coarse or CLOCKS[0]) + CLOCKS.step, -FINE_MHZ)) or coarse
    return [[f"a fixed {clock} MHz", tried(clock)] for clock in (coarse, fine) if clock]


def tuned_pace(study, folder):
    result = api.tune(replace(study, knobs={"pace.tpot": ["auto"]}), out=folder)
    return [[f"tune's pace of {result.best.settings.get('pace.tpot')}", result.gain.estimate if result.gain else 0.0]]


def governed(study, baseline, holdout):
    options = Options(out=Path(), holdout=holdout, gpu_control=study.gpu_control)
    simulated, blocks = SimulatedGovernor(study, options), []
    tails, tally = Tails(simulated.run), Tally(simulated.plan)
    simulated.play(tally, blocks.append)
    own = [block for block in blocks if block.governed and block.whole]
    saving = 1 - sum(block.joules for block in own) / sum(baseline["joules"][block.number] for block in own)
    ratios, result = overruns(study, tails.p95s(), baseline), tally.result(None, [])
    over = {key: round(float(ratio), 3) for key, ratio in ratios.items() if ratio > 1}
    gain = result.gain and f"{result.gain.estimate:.1%} ({result.gain.low:.1%} to {result.gain.high:.1%})"
    return (
        f"saves {saving:.1%}; {result.verdict}, measured {gain}; {len(over)} of {len(ratios)} stretches pass a limit,"
        f" and the worst is at {max(ratios.values()):.3f} of it {over or ''}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("azure_trace")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=DAYS, default=list(DAYS))
    parser.add_argument(
        "--mode", nargs="*", choices=["slo", "flat", "slo-root", "flat-no-root"], default=["slo", "flat"]
    )
    parser.add_argument("--holdout", type=float, default=0.1)
    parser.add_argument("--shorten", type=int, choices=[1, 2, 4], default=1, help="play so many times less of a day")
    parser.add_argument("--no-rivals", action="store_true")
    args = parser.parse_args()
    (folder := args.folder.resolve()).mkdir(parents=True, exist_ok=True)
    lengths = read_trace(args.azure_trace)
    for name in args.only:
        plain = study_for(name, folder, lengths, slo=False, root=True)
        played = functools.partial(replay, shortened(plain, args.shorten), {}, 0, DAY_S // STRETCH_S // args.shorten)
        baseline = cached(folder / f"{name}-replay-{args.shorten}.json", played)
        for mode in args.mode:
            study = study_for(name, folder, lengths, slo="slo" in mode, root=mode in ("flat", "slo-root"))
            line = f"{name}, {mode}: {governed(shortened(study, args.shorten), baseline, args.holdout)}"
            rivals = {
                "slo": functools.partial(tuned_pace, study, folder / f"{name}-pace"),
                "flat": functools.partial(best_fixed_clocks, study),
            }
            if mode in rivals and not args.no_rivals:
                for rival, saving in cached(folder / f"{name}-{mode}-rival.json", rivals[mode]):
                    line += f"; {rival} saves {saving:.1%}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
