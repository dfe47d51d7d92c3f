"""The H200's runs: a fit to the steps that the engine logged, and the same runs through the whole simulator."""

import gzip
import math
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median

import numpy as np
from msgspec.structs import replace

from calibration.fit import EXPERTS, POWER, TIME, solve
from calibration.measurements import grouped, rows
from perwatt.analysis.summary import summarize
from perwatt.hardware.gpus import Coefficients, Profile, find_profile
from perwatt.hardware.models import MODELS
from perwatt.records.load import Load, RequestClass
from perwatt.sim.engine_args import EngineArgs
from perwatt.sim.run import simulate
from perwatt.sim.startup import Machine, start_up
from perwatt.sim.step import StepConfig, StepModel

STEP = [*TIME, "serial_share", "launch_us", *POWER, *EXPERTS]
# For each host coefficient: the runs that constrain it, and the step sizes of its search.
HOST = {
    "launch_us": (lambda run: run.trace or run["rate"] > 4, (1.3, 1.1)),
    "api_request_us": (lambda run: run["concurrency"] > 1, (2, 1.4)),
    "api_latency_us": (lambda run: run["concurrency"] == 1 or 0 < run["rate"] <= 4, (2, 1.4, 1.15)),
}
RUN_WEIGHTS = {"ttft_p50_ms": 0.5, "tpot_p50_ms": 0.5, "mean_power_w": 2.0}
AZURE_SKIPPED_ROWS, AZURE_PROMPT_TOKENS = 600, 1100
FEW_STEPS = 10  # a median of fewer says little
STALL_S = 0.5  # no step takes so long: a kernel was being compiled

Work = tuple[float, ...]  # as `StepModel.cost` takes it


@dataclass(frozen=True)
class LoggedRun:
    row: dict[str, str]
    steps: Counter[Work]  # in the window
    # Steps, and the time that they took together.
    timings: list[tuple[Counter[Work], float]]
    trace: str | None

    @property
    def name(self) -> str:
        return self.row["run"]

    @property
    def dense(self) -> bool:
        return not MODELS[self.row["model"]].experts

    @property
    def unpaced_name(self) -> str:
        return self.name.rpartition("-p")[0] + "-p0"

    def __getitem__(self, column: str) -> float:
        return float(self.row[column] or 0)


def read_runs(folder: Path) -> list[LoggedRun]:
    logs = {group[0]["run"]: group for group in grouped(rows(folder / "h200" / "steps.csv.gz", gzip.open), "run")}
    runs = []
    for row in rows(folder / "h200" / "runs.csv"):
        log = np.array([[float(cell) for cell in list(step.values())[1:]] for step in logs[row["run"]]])
        times_s, prompt = log[:, 0], float(row["prompt_tokens"] or AZURE_PROMPT_TOKENS)
        work = [_work(*step, prompt) for step in log[:, 1:]]
        first = int(np.searchsorted(times_s, times_s[-1] - float(row["duration_s"])))
        timings = [] if float(row["pace_ms"]) else _timings(work[first:], times_s[first:])
        runs.append(LoggedRun(row, Counter(work[first:]), timings, _azure(folder).name if row["trace"] else None))
    return runs


@cache
def _azure(folder: Path):
    """A file that lasts as long as the process."""
    header, *lines = (folder / "traces" / "AzureLLMInferenceTrace_conv.csv").read_text().splitlines()
    file = tempfile.NamedTemporaryFile("w", suffix=".csv")  # noqa: SIM115
    print(header, *lines[AZURE_SKIPPED_ROWS:], sep="\n", file=file, flush=True)
    return file


def _work(requests: float, scheduled: float, context: float, prompt: float) -> Work:
    """The log does not say which requests are prompts, so their number comes from the run's usual length."""
    prompts = min(requests, max(1, round((scheduled - requests) / prompt))) if scheduled > requests else 0
    decodes = requests - prompts
    tokens = scheduled - decodes
    if decodes > 8 and scheduled not in range(448, 576):  # near the largest graph, each token counts
        decodes = 4 * math.ceil(decodes / 4) if decodes <= 32 else _rounded(decodes)
    tokens = _rounded(tokens) if tokens > 576 else tokens
    return decodes, _rounded(context * decodes / requests), prompts, tokens, tokens * min(tokens, prompt) / 2


def _rounded(value: float) -> float:
    """To steps of 10%, so that like steps are costed once."""
    return round(1.1 ** round(math.log(value, 1.1))) if value else 0


def _timings(work: list[Work], times_s: np.ndarray) -> list[tuple[Counter[Work], float]]:
    """Decode steps by batch, and spells of prompts by their largest step.

    A step's launch can show on the row before its own, so a spell takes in a decode step on either side.
    """
    decodes, spells, began = defaultdict(list), defaultdict(list), None
    for i in range(2, len(work) - 1):
        if any(step[2] for step in work[i - 1 : i + 2]):
            began = began or i
            continue
        decodes[work[i][0]].append((work[i], times_s[i] - times_s[i - 1]))
        # One request alone means that the engine may have stood idle before it.
        if began and min(step[0] for step in work[began:i]) and max(np.diff(times_s[began - 1 : i])) < STALL_S:
            largest = max(step[0] + step[3] for step in work[began:i])
            spells[largest > 512, largest > 2048].append((work[began:i], times_s[i - 1] - times_s[began - 1]))
        began = None
    timings = [
        (Counter([sorted(step for step, _ in some)[len(some) // 2]]), median(took_s for _, took_s in some))
        for some in decodes.values()
        if len(some) >= FEW_STEPS
    ]
    for some in spells.values():
        steps = Counter(step for spell, _ in some for step in spell)
        if steps.total() >= FEW_STEPS:
            timings.append((steps, sum(took_s for _, took_s in some)))
    return timings


def fit_steps(runs: list[LoggedRun], start: Coefficients, near: Coefficients | None = None) -> Profile:
    """Only `runs` and `start` shape the result. `near` is where the solver begins, to save it time."""
    gpu = replace(find_profile("h200"), fit=start)
    return solve(gpu, {}, STEP, [], lambda gpu, _: [e for run in runs for e in _step_errors(run, gpu)], near)[0]


def fit_h200(runs: list[LoggedRun], start: Coefficients, near: Coefficients | None = None) -> Profile:
    gpu = fit_steps(runs, start, near)
    # Only whole runs show what a request pays on its way, and how slow launches pile requests up. Their figures jump
    # as arrivals cross steps, so there is no slope to follow: each coefficient tries a stride up and a stride down.
    for name, (tells, strides) in HOST.items():
        error = cache(partial(_run_error, [run for run in runs if run.dense and tells(run)]))
        for stride in strides:
            values = (getattr(gpu.fit, name) * factor for factor in (1, stride, 1 / stride))
            gpu = min((replace(gpu, fit=replace(gpu.fit, **{name: value})) for value in values), key=error)
    return gpu


def _run_error(runs: list[LoggedRun], gpu: Profile) -> float:
    results = [(run, simulated(run, gpu)) for run in runs]
    return sum(w * abs(math.log(ours[name] / run[name])) for run, ours in results for name, w in RUN_WEIGHTS.items())


def _step_errors(run: LoggedRun, gpu: Profile) -> list[tuple[float, float]]:
    """Ratios of predicted to measured, each with its weight."""
    model = StepModel(StepConfig(gpu=gpu, model=MODELS[run.row["model"]]))
    costs = {work: model.cost(*work) for work in run.steps}
    joules = sum(count * costs[work].seconds * (costs[work].watts - model.idle_w) for work, count in run.steps.items())
    errors = [((model.idle_w + joules / run["duration_s"]) / run["mean_power_w"], 2.0)]
    for steps, took_s in run.timings:
        predicted_s = sum(count * costs[work].seconds for work, count in steps.items())
        errors.append((predicted_s / took_s, 1.0 if len(steps) > 1 else 2 / math.sqrt(len(run.timings))))
    return errors


def simulated(run: LoggedRun, gpu: Profile) -> dict[str, float]:
    """Of a run, this reads the load and the pace, and nothing that was measured."""
    request_class = RequestClass(
        trace=run.trace,
        rate=run["rate"] or None,
        concurrency=int(run["concurrency"]) or None,
        prompt_tokens=int(run["prompt_tokens"]) or None,
        output_tokens=int(run["output_tokens"]) or None,
    )
    config = start_up(Machine(gpu=gpu), MODELS[run.row["model"]], EngineArgs(max_model_len=32768))
    load = Load(classes={"main": request_class}, warmup_s=run["warmup_s"], duration_s=run["duration_s"])
    summary = summarize(simulate(replace(config, pace_s=run["pace_ms"] / 1000), load))
    return {
        "joules_per_output_token": summary.energy.joules_per_output_token,
        "mean_power_w": summary.energy.mean_power_w,
        "tpot_p50_ms": summary.tpot_s.p50 * 1000,
        "ttft_p50_ms": summary.ttft_s.p50 * 1000,
    }
