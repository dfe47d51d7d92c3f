"""Where a running deployment has parted from what its study proved. Figures are compared at like load."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from perwatt.analysis.gpu_series import LOCK_SLACK_MHZ
from perwatt.analysis.series import MOSTLY, column
from perwatt.doctor.evidence import Launch
from perwatt.host.secret_shapes import REDACTED
from perwatt.records.engine import EngineSample
from perwatt.records.gpu import GpuHistory
from perwatt.records.units import format_seconds
from perwatt.records.watch_status import Drift, Rates
from perwatt.watch.proved import Proved, work

LIKE = 1.25  # times a load that the study measured: further off, its figures say too little
FEWEST_REQUESTS = 20
# How far each figure may stray, as a factor. A study's runs are short, and an engine times itself without the network.
ALLOWED = {"load": 1.4, "prompt_tokens": 1.5, "output_tokens": 1.5, "ttft": 1.5, "tpot": 1.3, "energy": 1.2}
CHANCE = 4  # standard errors, since a day holds hundreds of comparisons. Lengths vary by about their mean
# Fewer tokens a step, as a factor, that undo much of a flat-latency saving; and how much requests differ in them.
FEWER_TOKENS_PER_STEP, STEP_SPREAD = 1.15, 0.2
FELT_TTFT_S = 0.05
UNPACED = 0.75  # of the proved time a token
# They say how the server is reached or paced, and not how it serves.
_UNCOMPARED = (
    "host",
    "port",
    "uds",
    "ssl-",
    "api-key",
    "served-model-name",
    "middleware",
    "scheduler-cls",
    "shutdown-timeout",
)
_DEPLOYMENT = ("pace", "flags", "gpu_settings")


def per_copy(rates: Rates, copies: float) -> Rates:
    """The share of one of several deployments that are each like the study's."""
    shared = ("power_w", "prompt_tokens_per_s", "output_tokens_per_s")
    return replace(rates, **{name: value / copies for name in shared if (value := getattr(rates, name)) is not None})


def expected(levels: Sequence[Rates], figure: str, load: float, idle: float | None = None) -> float | None:
    """Between the levels, by the root of the load, which is about how power grows. Past them, for power alone."""
    known = [(work(level), value) for level in levels if (value := getattr(level, figure)) is not None]
    if not known or load > LIKE * known[-1][0] or (idle is None and load < known[0][0] / LIKE):
        return None
    if idle is not None:
        top, watts = known[-1]
        known = [(0, idle), *known, (LIKE * top, idle + (watts - idle) * math.sqrt(LIKE))]
    return float(np.interp(math.sqrt(load), [math.sqrt(at) for at, _ in known], [value for _, value in known]))


def traffic_drift(proved: Proved, now: Rates) -> Iterator[Drift]:
    """`now` is of one copy, over minutes."""
    levels, load = proved.levels, work(now)
    requests = now.requests
    if requests is None:  # llama.cpp counts only tokens
        requests = (now.output_tokens_per_s or 0) * now.seconds / (levels[-1].output_tokens or math.inf)
    if now.output_tokens_per_s is None or requests < FEWEST_REQUESTS:
        return
    chance = math.exp(CHANCE / math.sqrt(requests))
    ratio = load / work(levels[-1])
    yield _drift(
        "load", ratio, ratio > max(ALLOWED["load"], chance), f"The load is {ratio:.1f} times the highest proved."
    )
    for figure, name in (("prompt_tokens", "Prompts"), ("output_tokens", "Replies")):
        if (tokens := getattr(now, figure)) and (lengths := column(levels, figure)):
            nearest = min(max(tokens, min(lengths)), max(lengths))
            strays = max(tokens / nearest, nearest / tokens) > max(ALLOWED[figure], chance)
            yield _drift(figure, tokens / nearest, strays, f"{name} have {tokens:,.0f} tokens, against {nearest:,.0f}.")
    for figure in ("ttft", "tpot"):
        if (seconds := getattr(now, f"{figure}_s")) and (then := expected(levels, f"{figure}_s", load)):
            slower = seconds > then * ALLOWED[figure] and (figure == "tpot" or seconds > then * chance + FELT_TTFT_S)
            text = f"Mean {figure.upper()} is {format_seconds(seconds)}, against {format_seconds(then)} at like load."
            yield _drift(figure, seconds / then, slower, text)
    if now.tokens_per_step and (proved_steps := column(levels, "tokens_per_step")):
        then = expected(levels, "tokens_per_step", load) or min(proved_steps)
        fell = then / now.tokens_per_step > max(FEWER_TOKENS_PER_STEP, chance**STEP_SPREAD)
        text = f"Fewer drafts are accepted: a step gives {now.tokens_per_step:.2f} tokens, against {then:.2f}."
        yield _drift("acceptance", now.tokens_per_step / then, fell, text)
    alike = expected(levels, "power_w", load) is not None
    if now.power_w and alike and (watts := expected(levels, "power_w", load, proved.idle_w)):
        ratio = now.power_w / watts
        text = f"A token takes {ratio - 1:.0%} more energy than was proved at like load."
        yield _drift("joules_per_output_token", ratio, ratio > ALLOWED["energy"], text)


def pace_drift(proved: Proved, samples: Sequence[EngineSample], now: Rates | None) -> Iterator[Drift]:
    """`samples` are the latest of the engines that answer."""
    if proved.pace_s is None or not samples:
        return
    gauges = [sample.pace_s for sample in samples]
    tpot_s = now.tpot_s if now and (now.requests or 0) >= FEWEST_REQUESTS else None
    proved_s = min(column(proved.levels, "tpot_s"), default=0)
    if code := next((sample.pace_obstacle for sample in samples if sample.pace_obstacle), None):
        yield _drift("pace", None, True, f"An engine has turned pacing off, for the reason `{code}`. See its log.")
    elif tpot_s and tpot_s < UNPACED * proved_s:
        text = f"The pace is lost: a token takes {format_seconds(tpot_s)}, against {format_seconds(proved_s)}."
        yield _drift("pace", tpot_s / proved_s, True, text)
    elif other := [gauge for gauge in gauges if gauge is not None and not math.isclose(gauge, proved.pace_s)]:
        yield _drift(
            "pace", None, True, f"The pace is {format_seconds(other[0])}, not {format_seconds(proved.pace_s)}."
        )
    else:
        # Behind vLLM's Rust front end there is no gauge, and only the tokens show the pace.
        lost = None in gauges and not (tpot_s and not any(gauge is not None for gauge in gauges))
        yield _drift("pace", None, lost, "An engine runs without the pacing file.")


def launch_drift(proved: Proved, launches: Sequence[Launch]) -> Iterator[Drift]:
    if proved.version and (versions := {launch.version for launch in launches if launch.version}):
        others = ", ".join(sorted(versions - {proved.version}))
        yield _drift("engine_version", None, bool(others), f"The engine is {others}, and {proved.version} was proved.")
    if proved.flags is not None and (seen := [launch.flags for launch in launches if launch.flags is not None]):
        then = {name: str(value) for name, value in proved.flags.items()}
        # Only names are shown, since a value may be a secret.
        changed = {
            f"--{name}"
            for flags in seen
            for name in {*flags, *then}
            if not name.startswith(_UNCOMPARED)
            and REDACTED not in then.get(name, "")
            and str(flags.get(name)) != then.get(name, "None")
        }
        yield _drift("flags", None, bool(changed), f"These differ from the recipe: {', '.join(sorted(changed))}.")


def gpu_drift(proved: Proved, gpus: Sequence[GpuHistory]) -> Iterator[Drift]:
    """A reboot takes a cap and a lock away."""
    lost, compared = [], False
    for gpu in gpus:
        limit_w, clocks = gpu.info.power_limit_w, column(gpu.samples, "sm_clock_mhz")
        if proved.power_limit_w and limit_w:
            compared = True
            if round(limit_w) != round(proved.power_limit_w):
                lost.append(f"{gpu.info.label} has a limit of {limit_w:g} W, not {proved.power_limit_w:g} W.")
        if proved.clock_mhz and clocks:
            compared = True
            if sum(clock > proved.clock_mhz + LOCK_SLACK_MHZ for clock in clocks) >= MOSTLY * len(clocks):
                lost.append(f"{gpu.info.label} runs above its lock at {proved.clock_mhz:g} MHz.")
    if compared:
        yield _drift("gpu_settings", None, bool(lost), " ".join(lost[:1]))


def advice_on(drift: Sequence[Drift]) -> str | None:
    figures = {each.figure for each in drift if each.drifted}
    if figures & set(_DEPLOYMENT):
        return "The recipe is not what runs. Deploy it again, or tune what runs now."
    if "engine_version" in figures:
        return "Run `perwatt check` on the new version, and tune again if it says `worse`."
    if "acceptance" in figures:
        return "The text has become harder to draft, so the pace saves less. Tune again with today's --prompts."
    if figures & {"load", "prompt_tokens", "output_tokens"}:
        return "If this traffic is here to stay, tune again on it: `perwatt tune --traffic-of URL -- COMMAND`."
    return "The same traffic costs more than was proved. Look at the findings, then tune again." if figures else None


def _drift(figure: str, ratio: float | None, drifted: bool, text: str) -> Drift:
    return Drift(figure=figure, ratio=ratio, drifted=drifted, text=text if drifted else "")
