"""The output gate on real llama.cpp: settings that only reword must pass, and damaged ones must not.

    python -m benchmarks.output_gate FOLDER -- llama-server -m MODEL.gguf -c 4096 -np 2

Each sample is kept in FOLDER, so a second run takes only those that are missing.
"""

import argparse
from pathlib import Path

from perwatt.analysis.output_checks import OutputSample, judge_output, loop_start
from perwatt.host.files import read_json, write_json
from perwatt.records.load import RequestClass
from perwatt.records.settings import format_settings
from perwatt.records.study import Study, Target
from perwatt.rigs.choose import open_rig
from perwatt.tune.gate import sample_output

CASES = {
    "baseline": {},
    "wrong-rope": {"engine.rope-freq-base": 100},
    "no-flash": {"engine.flash-attn": "off"},
    "k-q8": {"engine.flash-attn": "off", "engine.cache-type-k": "q8_0"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=len(CASES), help="take at most so many new samples")
    parser.add_argument("folder", type=Path)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    study = Study(engine=Target(command=tuple(args.command)), workload={"main": RequestClass()})
    paths = {name: args.folder / f"{name}.json" for name in CASES}
    with open_rig(study, args.folder, tuning=True, say=print) as rig:
        for name in [name for name in CASES if not paths[name].exists()][: args.most]:
            rig.apply(CASES[name])
            began_s = rig.now_s()
            write_json(paths[name], sample_output(rig, study))
            print(f"{name}: sampled in {rig.now_s() - began_s:.0f} s", flush=True)
    samples = {name: read_json(path, OutputSample) for name, path in paths.items() if path.exists()}
    for name, sample in samples.items():
        print(f"\n{format_settings(CASES[name])}")
        print(f"  same text as the baseline: {sample.long == samples['baseline'].long}")
        print(f"  loops from character: {[loop_start(text) for text in sample.long]}")
        print(f"  recalled: {sum(recall.found for recall in sample.recall)} of {len(sample.recall)}")
        print(f"  {judge_output(samples['baseline'], sample) or 'passes'}")


if __name__ == "__main__":
    main()
