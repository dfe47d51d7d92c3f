"""What pacing and speculation save on your GPU, measured on real vLLM with perwatt's own code.

    make measure-gpu
    python -m benchmarks.measure_gpu [--rate 4] [--speculation JSON] [-- vllm serve MODEL ...]

It needs a free NVIDIA GPU with 24 GB, and `vllm` on PATH. It needs no root, only reads the GPU, and stops within ten
minutes. By default the weights are random, so only the configuration and the tokenizer are fetched. Random weights
say nothing about acceptance, so vLLM is told to accept 2.5 tokens a step. Step times and power are still the true ones.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from perwatt.analysis.summary import summarize
from perwatt.knobs.values import pace_value
from perwatt.records.errors import PerwattError
from perwatt.records.units import format_seconds
from perwatt.rigs.choose import open_rig
from perwatt.study.file import study_of

COMMAND = "vllm serve Qwen/Qwen3-8B --load-format dummy --max-model-len 4096"
SPECULATION = {
    "method": "eagle3",
    "model": "RedHatAI/Qwen3-8B-speculator.eagle3",
    "num_speculative_tokens": 3,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_length": 2.5,
}
LIMIT_S = 570  # leaves time to stop the engine
FLAT = 1.05  # the pace under speculation, in times the stock server's TPOT p95
HEADER = ("Setting", "Pace", "Power", "Saved", "Tokens a step", "TTFT p95", "TPOT p95", "End-to-end p95")


def measured(rig, load, pace, speculation):
    """Each row's name, pace and summary. Requests bring their pace, so the engine starts only twice."""

    def run(settings):
        rig.apply(settings, live_pace=True)
        summary = summarize(run := rig.run(load))
        if run.cut_short or summary.requests.failed or not summary.requests.ok or not summary.energy:
            raise PerwattError("A run was cut short, had failed requests, or got no energy reading.")
        for note in run.notes:
            print(note.text, file=sys.stderr)
        return summary

    yield "stock", None, (stock := run({}))
    yield "paced", pace, run({"pace.tpot": pace})
    faster, flat = {"engine.speculative-config": speculation}, pace_value(round(FLAT * stock.tpot_s.p95, 4))
    yield "speculation", None, run(faster)
    yield "speculation, paced back", flat, run(faster | {"pace.tpot": flat})


def row(name, pace, summary, stock):
    watts = summary.energy.mean_power_w
    saved = 1 - watts / stock.energy.mean_power_w
    latencies = (format_seconds(spread.p95) for spread in (summary.ttft_s, summary.tpot_s, summary.e2e_s))
    return name, pace or "", f"{watts:.0f} W", f"{saved:.0%}", f"{summary.tokens_per_step or 1:.1f}", *latencies


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rate", type=float, default=4, help="requests a second")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--prompts", help="a file of prompts, for real weights and true acceptance")
    parser.add_argument("--pace", default="25ms", help="of the row without speculation")
    parser.add_argument("--speculation", default=json.dumps(SPECULATION), help="vLLM's --speculative-config")
    parser.add_argument("--warmup", default="10s")
    parser.add_argument("--duration", default="30s", help="of each of the four runs")
    parser.add_argument("command", nargs="*", default=COMMAND.split())
    args = parser.parse_args(words)
    text = {"prompts": args.prompts} if args.prompts else {"prompt_tokens": args.prompt_tokens}
    # Even arrivals give every run the same work, which a run this short would not get by chance.
    chat = {"rate": args.rate, "arrivals": "constant", "output_tokens": args.output_tokens, **text}
    study = {"engine": {"command": args.command}, "workload": {"chat": chat | {"fields": {"temperature": 0}}}}
    study = study_of(study | {"warmup": args.warmup, "duration": args.duration, "gpu_control": False})
    folder, stock = Path(tempfile.mkdtemp(prefix="perwatt-measure-")), None
    print(f"The engine's logs are in {folder}.", file=sys.stderr)
    with open_rig(study, folder, tuning=True, say=lambda text: print(text, file=sys.stderr)) as rig:
        if not rig.facts.measures_energy:
            raise PerwattError("There is no NVIDIA GPU here whose energy can be read.")
        rig.check("pace.tpot", [args.pace])
        rig.set_deadline(rig.now_s() + LIMIT_S)
        for name, pace, summary in measured(rig, study.load, args.pace, args.speculation):
            if stock is None:
                stock, facts = summary, rig.facts
                print(f"{facts.model} on {facts.gpus[0].name}, vLLM {facts.version}, {args.rate:g} requests/s\n")
                print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
            print(f"| {' | '.join(row(name, pace, summary, stock))} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except PerwattError as error:
        sys.exit(str(error))
