"""How the governor's interval behaves over many noisy days: `python -m benchmarks.govern_proof [DAYS]`.

The simulator gives the power of an H100 with Qwen3-8B at each load, by itself, paced and at a lower clock. Blocks are
then drawn from those curves, since whole days in the simulator would take hours. Each day has one of the shapes of
`whole_day`, and noise in its load, its reply lengths, the GPU's draw and the meter. Someone looks after every pair.
"""

import sys

import numpy as np

from benchmarks.whole_day import DAYS
from perwatt.govern.limits import Limits
from perwatt.govern.plan import Plan
from perwatt.govern.proof import Block
from perwatt.govern.tally import Tally
from perwatt.govern.traffic import Traffic
from perwatt.rigs.simulated import SimulatedRig
from perwatt.study.file import study_of

RATES = np.array([0.001, 0.05, 0.15, 0.4, 1, 2, 4, 8, 13, 18])
PROMPT_TOKENS, LENGTH_SPREAD = 1100, 0.7
GOVERNORS = {"does nothing": {}, "paces": {"pace.tpot": "47.5ms"}, "lowers the clock": {"gpu.clock": 1440}}
BLOCKS, BLOCK_S, MEASURED_S = 144, 600, 540


def power_curve(settings):
    def power_w(rate):
        lengths = {"prompt_tokens": PROMPT_TOKENS, "output_tokens": 240}
        engine = {"simulate": "h100-sxm", "model": "qwen3-8b"}
        study = study_of({"engine": engine, "workload": {"main": {"rate": float(rate), **lengths}}, "duration": "10d"})
        (rig := SimulatedRig(study)).apply(settings)
        run, seconds = rig.steered(study.load), max(60, 400 / rate)
        run.run_until(30)
        before = run.joules
        run.run_until(30 + seconds)
        return (run.joules - before) / seconds

    watts = list(map(power_w, RATES))
    return lambda rates: np.interp(rates, RATES, watts)


def wandering(random, spread):
    """Noise that lasts for an hour or so."""
    steps, values = random.normal(0, spread * np.sqrt(1 - 0.85**2), BLOCKS), [random.normal(0, spread)]
    for step in steps[1:]:
        values.append(0.85 * values[-1] + step)
    return np.exp(values)


def one_day(seed, own_w, governed_w):
    """Whether any look missed the truth so far, whether any said `improved`, and the day's result and truth."""
    random, hours = np.random.default_rng(seed), (np.arange(BLOCKS) + 0.5) / 6
    parts = [part for parts in list(DAYS.values())[seed % len(DAYS)].values() for part in parts]
    luck = wandering(random, 0.15) * random.lognormal(0, 0.1, BLOCKS) * np.where(random.random(BLOCKS) < 0.02, 3, 1)
    counts = np.array([random.poisson(rate(hours) * luck * MEASURED_S) for rate, _ in parts])
    requests, lengths = counts.sum(axis=0), np.array([prompt or PROMPT_TOKENS for _, prompt in parts])
    chance = LENGTH_SPREAD / np.sqrt(np.maximum(requests, 1))
    prompts = lengths @ counts * random.lognormal(0, chance)
    # The proof sees neither the lengths of the replies nor the temperature.
    replies = requests * random.lognormal(0, chance) * wandering(random, 0.05)
    load = (0.7 * replies + 0.3 * prompts / PROMPT_TOKENS) / MEASURED_S
    watts = np.array([own_w(load), governed_w(load)]) * wandering(random, 0.02) * random.normal(1, 0.01, BLOCKS)
    plan = Plan(seed=seed, block_s=BLOCK_S, holdout=0.5, limits=Limits(), gpu_control=True, replicas=1, gpus=1)
    tally, missed, improved, stopped = Tally(plan), False, False, False
    for number in range(BLOCKS):
        arm = plan.is_governed(number)
        traffic = Traffic(seconds=MEASURED_S, requests=requests[number], prompt_tokens=prompts[number])
        power = {"power_w": watts[int(arm), number], "joules": watts[int(arm), number] * BLOCK_S}
        tally.add(Block(number=number, governed=arm, whole=True, seconds=BLOCK_S, traffic=traffic, **power))
        if number % 2 and (gain := tally.proof.gain()):
            truth = 1 - watts[1, : number + 1].sum() / watts[0, : number + 1].sum()
            missed |= not gain.low <= truth <= gain.high
            improved = improved or (gain.low > 0 and tally.result(None, []).verdict == "improved")
            stopped |= bool(tally.proof.harm())
    return gain.low <= truth <= gain.high, not missed, improved, stopped, truth, (gain.high - gain.low) / 2


def main(days=200):
    curves = {name: power_curve(settings) for name, settings in GOVERNORS.items()}
    for place, (name, curve) in enumerate(curves.items()):
        table = np.array([one_day(place * days + seed, curves["does nothing"], curve) for seed in range(days)])
        at_end, always, improved, stopped, truth, _ = table.mean(axis=0)
        reach = np.percentile(100 * table[:, -1], [50, 95, 100]).round(1)
        print(
            f"A governor that {name} saves {truth:.1%}. The interval covers that on {at_end:.1%} of {days} days, and at"
            f" every look on {always:.1%}. Some look says improved on {improved:.1%}, and stopped on {stopped:.1%}."
            f" A day gives {reach[0]} points on either side (p95 {reach[1]}, most {reach[2]}).",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
