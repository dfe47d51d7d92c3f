"""How often a whole study says `improved`, and how often its recipe holds a change that does nothing.

    python -m benchmarks.tune_errors
    python -m benchmarks.tune_errors --spaces search --gains 0.2 --helpful 2 --noise 0.05 0

A budget of 2 h, 120 s a restart and 60 s a run. By default every metric of a run has 3% noise and starts differ by 4%,
which is 5% together.
"""

import argparse
import itertools
import random
import tempfile
from collections import Counter
from pathlib import Path

from tests.tune.scripted_rig import USUAL, ScriptedRig, study_of, tune

ENGINE = {"engine.max-num-seqs": [32, 64, 128], "engine.max-num-batched-tokens": [512, 1024, 8192]}
SPACES = {
    "grid": ENGINE,  # 16 settings, which fit the budget
    "search": ENGINE | {"engine.stream-interval": [4, 16], "gpu.clock": [1800, 1500, 1200]},  # 192, which do not
}


def outcomes(knobs, gain, seed, args):
    """The gain belongs to one value of each helpful knob. Those need a restart, and are drawn anew for each study."""
    draw = random.Random(seed)
    helpful = {knob: draw.choice(knobs[knob]) for knob in draw.sample(list(ENGINE), args.helpful if gain else 0)}

    def truth(settings):
        return {"energy": USUAL["energy"] * (1 - gain) ** len(helpful.items() & settings.items())}

    rig = ScriptedRig(truth, noise=args.noise[0], start_noise=args.noise[1], seed=seed, requests=3)
    with tempfile.TemporaryDirectory() as folder:
        result = tune(study_of(knobs), rig, Path(folder))
    assert rig.now_s() <= 7200
    if result.verdict != "improved":
        return [result.verdict]
    recipe, marked = result.best.settings, {verdict.knob for verdict in result.knobs if verdict.unproved}
    idle = {knob for knob, value in recipe.items() if helpful.get(knob) != value}
    if idle == recipe.keys():
        return ["false win"]
    flaws = {
        "with an idle change": idle,
        "with an idle change that is not marked": idle - marked,
        "with a helpful change that is marked": marked - idle,
        "without a helpful change": helpful.items() - recipe.items(),
    }
    return ["true win", *(flaw for flaw, changes in flaws.items() if changes)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0, help="the tuner is developed on those from 10000")
    parser.add_argument("--gains", type=float, nargs="+", default=[0.0, 0.1], help="of each helpful knob")
    parser.add_argument("--helpful", type=int, choices=[1, 2], default=1, help="how many knobs have the gain")
    parser.add_argument("--noise", type=float, nargs=2, default=[0.03, 0.04], metavar=("RUN", "START"))
    parser.add_argument("--spaces", nargs="+", choices=SPACES, default=list(SPACES))
    args = parser.parse_args()
    for name, gain in itertools.product(args.spaces, args.gains):
        seeds = range(args.first_seed, args.first_seed + args.studies)
        counts = Counter(outcome for seed in seeds for outcome in outcomes(SPACES[name], gain, seed, args))
        found = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        print(f"{name}, true gain {gain:.0%}, {args.studies} studies: {found}", flush=True)


if __name__ == "__main__":
    main()
