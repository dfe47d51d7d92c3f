"""Lower precision and speculation against published tables that no fit has seen."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from calibration.holdout import median_and_worst
from calibration.measurements import rows
from perwatt.analysis.summary import summarize
from perwatt.hardware.gpus import find_profile
from perwatt.hardware.models import find_model
from perwatt.records.load import Distribution, Load, RequestClass
from perwatt.sim.acceptance import kept_shares
from perwatt.sim.engine_args import EngineArgs, Speculation
from perwatt.sim.run import simulate
from perwatt.sim.startup import Machine, start_up

# The table gives no lengths but the 4,096 of `capacity`, so the rest are guesses at chat.
PROMPT_TOKENS = {"latency": 200, "busy": 200, "capacity": 4096}
REPLIES = Distribution(distribution="uniform", min=128, max=384)
EAGLE_SPEEDUPS = {("latency", 1): 1.68, ("busy", 64): 1.18}  # of EAGLE-3 alone, from the text of the same source


def test_levers(folder: Path) -> None:
    _precision_ladder(folder)
    _draft_lengths(folder)


def _precision_ladder(folder: Path) -> None:
    """Qwen3-1.7B on an L4. Its rows with both an FP8 cache and speculation lost their CUDA graphs, and are left out."""
    table = [row for row in rows(folder / "measured" / "l4_precision_ladder.csv") if row["workload"] in PROMPT_TOKENS]
    cases = [
        (r["workload"], int(r["users"]), r["server"], float(r["speedup"])) for r in table if r["server"] in ("w", "wk")
    ]
    errors = []
    for workload, streams, server, measured in [*cases, *((*load, "s", gain) for load, gain in EAGLE_SPEEDUPS.items())]:
        speedup = _tokens_per_s(workload, streams, server) / _tokens_per_s(workload, streams, "")
        errors.append(speedup / measured - 1)
        print(f"    {workload}, {streams} streams, {server}: {speedup:.2f} times as fast, against {measured:.2f}")
    print(f"L4 precision and speculation, {len(errors)} speed-ups: {median_and_worst(errors)}")


def _tokens_per_s(workload: str, streams: int, letters: str) -> float:
    args = EngineArgs(
        max_model_len=8192,
        quantization="fp8" if "w" in letters else None,
        kv_cache_dtype="fp8" if "k" in letters else "auto",
        speculative_config=Speculation("eagle", 3) if "s" in letters else None,
    )
    config = start_up(Machine(gpu=find_profile("l4")), find_model("qwen3-1.7b"), args)
    chats = RequestClass(concurrency=streams, prompt_tokens=PROMPT_TOKENS[workload], output_tokens=REPLIES)
    return summarize(simulate(config, Load(classes={"main": chats}, warmup_s=60, duration_s=300))).output_tokens_per_s


def _draft_lengths(folder: Path) -> None:
    """Each head's acceptance is read from its row with three drafts, and then predicts its other seven rows."""
    sweeps, errors = defaultdict(dict), []
    for row in rows(folder / "measured" / "acceptance_lengths.csv"):
        sweeps[row["model"], row["mode"]][int(row["draft_tokens"])] = float(row["tokens_per_step"])
    chances = np.linspace(0, 1, 201)
    for sweep in sweeps.values():
        chance = np.interp(sweep[3], [1 + sum(kept_shares(each, 3)) for each in chances], chances)
        errors += [(1 + sum(kept_shares(chance, n))) / measured - 1 for n, measured in sweep.items() if n != 3]
    print(f"Tokens a step by draft length, {len(errors)} rows: {median_and_worst(errors)}")
