"""What the simulator says of scheduling and routing, and how fast it says it.

python benchmarks/simulator.py AzureLLMInferenceTrace_conv.csv
"""

import sys
import tempfile
import time
from pathlib import Path

from perwatt.analysis.summary import pool, summarize
from perwatt.records.load import Distribution, RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig

POLICY, SENT = {"engine.scheduling-policy": "priority"}, {"client.chat.priority": "high"}
EAGLE = {"engine.speculative-config": {"method": "eagle3", "num_speculative_tokens": 3}}
SEEDS = 5


def run(gpu, command, workload, settings, **load):
    study = Study(engine=Target(simulate=gpu, command=("vllm", "serve", *command.split())), workload=workload, **load)
    rig = SimulatedRig(study)
    rig.apply(settings)
    return rig.run(study.load)


def speed(trace):
    azure, closed = RequestClass(trace=trace), RequestClass(concurrency=32, prompt_tokens=200, output_tokens=400)
    many = RequestClass(concurrency=4096, requests=16384)
    loads = {
        "Azure conversation trace, one H100": ("h100-sxm", "qwen3-8b", azure, {}),
        "the same, paced at 25 ms": ("h100-sxm", "qwen3-8b", azure, {"pace.tpot": "25ms"}),
        "the same, with EAGLE-3 and paced at 8 ms": ("h100-sxm", "qwen3-8b", azure, EAGLE | {"pace.tpot": "8ms"}),
        "32 streams of 200 in, 400 out": ("h100-sxm", "qwen3-8b", closed, {}),
        "4,096 streams, eight H100s": ("h100-sxm:8", "qwen2.5-0.5b -dp 8", many, {}),
    }
    for name, (gpu, command, request_class, settings) in loads.items():
        began_s = time.process_time()
        result = run(gpu, command, {"main": request_class}, settings)
        summarize(result)
        took_s = time.process_time() - began_s
        print(
            f"{name}: {result.window_end_s:.0f} s in {took_s:.3f} s of CPU, "
            f"{result.window_end_s / took_s:,.0f} times real time, "
            f"{took_s / len(result.requests) * 1e6:.0f} us a request"
        )


def chats_behind_documents(folder):
    """The run made on real vLLM, with the documents and limits four times as large, as a GB10 is faster than a CPU."""
    small, threshold = {"engine.max-num-batched-tokens": 1024}, {"engine.long-prefill-token-threshold": 256}
    rows = {
        "baseline": {},
        "small step": small,
        "small step, priority sent to fcfs": small | SENT,
        "priority policy, priority sent": POLICY | SENT,
        "small step, priority policy, none sent": small | POLICY,
        "small step, priority policy, priority sent": small | POLICY | SENT,
        "threshold": threshold,
    }
    chats = folder / "chats.csv"
    chats.write_text("timestamp,prompt_tokens,output_tokens\n" + "".join(f"{t},30,8\n" for t in (0, 0.5, 2, 3.5, 5)))
    print("\nWorst chat TTFT in seconds, behind eight documents and behind one:")
    for name, settings in rows.items():
        waits = []
        for count in (8, 1):
            documents = RequestClass(concurrency=count, requests=count, prompt_tokens=32960 // count, output_tokens=8)
            workload = {"docs": documents, "chat": RequestClass(trace=str(chats))}
            command = "qwen3-8b --max-num-seqs 32 --max-num-batched-tokens 16384"
            waits.append(summarize(run("gb10", command, workload, settings, warmup_s=0)).classes["chat"].ttft_s.max)
        print(f"  {name}: {waits[0]:.1f}, {waits[1]:.1f}")


def compare(title, gpu, command, workload, before, after, **load):
    a, b = (
        pool([run(gpu, command, workload, settings, seed=seed, **load) for seed in range(SEEDS)])
        for settings in (before, after)
    )
    figures = {
        "J/token": lambda summary: summary.energy.joules_per_output_token,
        "tokens/s": lambda summary: summary.output_tokens_per_s,
        "TTFT p95": lambda summary: summary.ttft_s.p95,
        "TPOT p95": lambda summary: summary.tpot_s.p95,
    }
    if "chat" in workload:
        figures["chat TTFT p95"] = lambda summary: summary.classes["chat"].ttft_s.p95
    print(f"  {title}:", ", ".join(f"{name} {figure(b) / figure(a) - 1:+.1%}" for name, figure in figures.items()))


def routing_and_replicas(trace):
    def varied(mean):
        return Distribution(distribution="lognormal", mean=mean, stddev=mean, max=10 * mean)

    azure, llama = {"main": RequestClass(trace=trace)}, "llama-3.1-8b --max-model-len 16384"
    mixed = {
        "chat": RequestClass(rate=2, prompt_tokens=100, output_tokens=100),
        "docs": RequestClass(rate=0.2, prompt_tokens=6000, output_tokens=100),
    }
    closed = {"main": RequestClass(concurrency=16, prompt_tokens=varied(400), output_tokens=varied(150))}
    least, length = ({"layout.replicas": 2, "router.policy": policy} for policy in ("least-load", "length"))
    print("\nlength against least-load, two GPUs with a replica each:")
    compare("Azure trace, H100", "h100-sxm:2", llama, azure, least, length)
    compare("16 streams, A10", "a10:2", llama, closed, least, length, duration_s=600)
    compare("chats and documents, A10", "a10:2", llama, mixed, least, length, duration_s=600)
    print("\nTwo replicas a GPU against one:")
    two = {"layout.replicas": 2}
    compare("Azure trace, H100, 8B", "h100-sxm", llama, azure, {}, two)
    compare("16 streams, A10, 3B", "a10", "qwen2.5-3b", closed, {}, two, duration_s=600)
    busy = {"main": RequestClass(concurrency=256, prompt_tokens=varied(400), output_tokens=varied(150))}
    compare("256 streams, H100, 0.5B", "h100-sxm", "qwen2.5-0.5b", busy, {}, two, duration_s=20)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    speed(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        chats_behind_documents(Path(scratch))
    routing_and_replicas(sys.argv[1])
