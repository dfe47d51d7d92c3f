"""How often a whole study says `improved` where no knob matters, and where one value truly gains 10%.

    python -m benchmarks.tune_errors

A budget of 2 h, 120 s a restart, 60 s a run, 3% noise on every figure of a run, and starts that differ by 4%.
"""

import argparse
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


def verdict(knobs, gain, seed):
    """The gain belongs to one value of one knob that needs a restart, drawn anew for each study."""
    knob = random.Random(seed).choice(list(ENGINE))
    lucky = random.Random(seed + 0.5).choice(knobs[knob])

    def truth(settings):
        return {"energy": USUAL["energy"] * (1 - gain)} if settings.get(knob) == lucky else {}

    rig = ScriptedRig(truth, noise=0.03, start_noise=0.04, seed=seed, requests=3)
    with tempfile.TemporaryDirectory() as folder:
        result = tune(study_of(knobs), rig, Path(folder))
    assert rig.now_s() <= 7200
    wrong = gain and result.verdict == "improved" and not truth(result.best.settings)
    return "improved by the wrong knob" if wrong else result.verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--gains", type=float, nargs="+", default=[0.0, 0.1])
    parser.add_argument("--spaces", nargs="+", choices=SPACES, default=list(SPACES))
    args = parser.parse_args()
    for name in args.spaces:
        for gain in args.gains:
            counts = Counter(verdict(SPACES[name], gain, args.first_seed + seed) for seed in range(args.studies))
            print(
                f"{name}, true gain {gain:.0%}: {counts['improved'] / args.studies:.1%} improved {dict(counts)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
