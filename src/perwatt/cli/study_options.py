"""The flags that describe a study, declared once for `bench`, `tune`, `sweep` and `check`.

A flag sets the study's key of the same name. `study/flags.py` converts the values, and is imported only when a command
runs, so that `--help` stays quick.
"""

# ruff: noqa: RUF009  (Typer reads each flag from the default of its field.)

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from perwatt.cli.engine_command import TakesEngineCommand, engine_command
from perwatt.records.check_result import TARGET_FLAGS

if TYPE_CHECKING:
    from perwatt.records.study import Study

Values = list[str] | None  # Any flag may be repeated. `study/flags.py` decides what a repeat means.
_GIVEN = "perwatt.study_flags"  # the key in the context's `meta`


def _flag(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(None, name, metavar=metavar, help=help)


@dataclass
class StudyFlags:
    # Typer adds the outer brackets.
    file: str | None = typer.Argument(None, metavar="STUDY] [-- COMMAND...", hidden=True)
    url: Values = _flag("--url", "URL", "A server that is running, with or without /v1.")
    from_: Values = _flag("--from", "FILE[:NAME]", "A Compose file, manifest, Helm values, unit or start script.")
    simulate: Values = _flag("--simulate", "GPU[:COUNT]", "Simulate vLLM on these GPUs, such as h100-sxm or a10:2.")
    nodes: Values = _flag("--nodes", "N", "One engine spans this many hosts: simulated, or with --ray.")
    model: Values = _flag("--model", "NAME", "The model to simulate (a name or a config.json), or to ask a server for.")
    kind: Values = _flag("--kind", "ENGINE", "vllm, llama.cpp or sglang, where the command does not show it.")
    tokenizer: Values = _flag("--tokenizer", "NAME", "Counts tokens where the server reports none.")
    start_timeout: Values = _flag("--start-timeout", "TIME", "How long the engine may take to start. [default: 20m]")
    rate: Values = _flag(
        "--rate", "N|auto", "Requests a second, in an open loop. auto finds the highest that meets --slo."
    )
    concurrency: Values = _flag("--concurrency", "N", "Streams in a closed loop. [default: 8]")
    trace: Values = _flag("--trace", "FILE", "Replay these arrival times and lengths.")
    traffic_of: Values = _flag(
        "--traffic-of", "URL|FILE...", "Send the lengths and the rate that a server's /metrics shows. It is only read."
    )
    prometheus: Values = _flag("--prometheus", "URL|FILE", "Replay the busiest day that a Prometheus has of the model.")
    since: Values = _flag("--since", "TIME", "How far back to read Prometheus. [default: 7d]")
    match: Values = _flag("--match", "LABEL=VALUE,...", "Only the engines with these labels in Prometheus.")
    speedup: Values = _flag("--speedup", "X", "Play the trace this many times faster.")
    arrivals: Values = _flag("--arrivals", "KIND", "poisson, bursty or constant. [default: poisson]")
    prompt_tokens: Values = _flag("--prompt-tokens", "N", "A length, or a distribution in YAML. [default: 256]")
    output_tokens: Values = _flag("--output-tokens", "N", "A length, or a distribution in YAML. [default: 128]")
    prompts: Values = _flag("--prompts", "FILE", "Real prompts: text, JSON Lines, ShareGPT or OpenAI Batch.")
    text: Values = _flag(
        "--text", "KIND", "Without --prompts: filler or natural. [default: natural where the engine speculates]"
    )
    shared_prefix: Values = _flag("--shared-prefix", "N", "Tokens that all prompts start with.")
    turns: Values = _flag("--turns", "N", "Turns in each conversation.")
    acceptance: Values = _flag(
        "--acceptance", "SHARE", "With --simulate: the mean chance that a draft token is kept. [default: as in chat]"
    )
    api: Values = _flag("--api", "API", "chat or completions. [default: chat]")
    slo: Values = _flag("--slo", "METRIC=TIME,...", "Latency limits, such as ttft_p95=2s,tpot_p95=50ms,e2e_p95=none.")
    duration: Values = _flag("--duration", "TIME", "The length of one run. [default: 60s, or as the replies need]")
    requests: Values = _flag("--requests", "N", "Measure exactly this many requests instead.")
    warmup: Values = _flag("--warmup", "TIME", "Load before the window opens; 0 for none. [default: as needed]")
    settle: Values = _flag("--settle", "TIME", "Warm up for at most this much longer, until temperature levels off.")
    stall: Values = _flag("--stall", "TIME", "A stream that is silent for this long has failed. [default: 5m]")
    seed: Values = _flag("--seed", "N", "Decides arrivals and lengths. [default: 0]")
    processes: Values = _flag("--processes", "N", "Client processes. [default: as many as needed]")
    goal: Values = _flag("--goal", "GOAL", "energy, throughput, or a latency such as ttft_p95 or chat.e2e_p99.")
    gpus: Values = _flag("--gpus", "0,1|UUIDS|none", "The GPUs to meter and control. [default: the engine's]")
    dcgm: Values = _flag("--dcgm", "URL,...", "dcgm-exporters that meter GPUs on other hosts.")
    ray: Values = _flag("--ray", "ADDRESS", "A Ray cluster: for trials side by side, or one engine across its nodes.")
    price_per_kwh: Values = _flag("--price-per-kwh", "PRICE", "Adds the cost of a million tokens.")
    price_per_gpu_hour: Values = _flag("--price-per-gpu-hour", "PRICE", "Adds what the GPUs in use cost a day.")
    peak_rate: Values = _flag("--peak-rate", "N", "The busiest load in requests a second, where no trace shows it.")
    allow_live: bool | None = _flag("--allow-live", None, "Go ahead although the server or a GPU is already busy.")


@dataclass
class TuneFlags(StudyFlags):
    budget: Values = _flag("--budget", "TIME", "All the time that it may take. [default: 2h; a simulation extends it]")
    tolerance: Values = _flag("--tolerance", "SHARE", "How much worse any p95, or throughput, may get. [default: 10%]")
    min_gain: Values = _flag("--min-gain", "SHARE", "The smallest gain that is worth a change. [default: 2%]")
    headroom: Values = _flag("--headroom", "SHARE", "How far above the peak a recipe must hold. [default: 25%]")
    trials_per_node: Values = _flag(
        "--trials-per-node", "N", "With --ray: trials that may share a host's CPU. [default: 1]"
    )
    gpu_control: bool | None = _flag(
        "--gpu-control/--no-gpu-control",
        None,
        "Let perwatt pick power limits and clocks to try. [default: if simulated]",
    )
    draft: Values = _flag("--draft", "MODEL", "A draft head, such as an EAGLE-3 head, that speculation may use.")
    quantize: bool | None = _flag(
        "--quantize", None, "Let perwatt lower the precision of weights and cache, if the output stays close."
    )
    knobs: Values = _flag("--knob", "KNOB=A,B", "A knob and its values, or pace.tpot=auto. May be repeated.")


@dataclass
class CheckFlags(StudyFlags):
    gpu_control: bool | None = _flag(
        "--gpu-control/--no-gpu-control",
        None,
        "Whether to apply the stored power limit and clock. [default: if they were real]",
    )


class StudyCommand(TakesEngineCommand):
    """A command that has the fields of `flags` beside the parameters of its own function."""

    flags: type[StudyFlags] = StudyFlags
    only: tuple[str, ...] = ()  # the fields to offer; empty for all

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        declared = typer.Typer(add_completion=False)
        declared.command()(self.flags)
        self._shared = [
            each for each in typer.main.get_command(declared).params if each.name in self.only or not self.only
        ]
        self.params = [*self._shared, *self.params]

    def parse_own_args(self, context: Any, words: list[str]) -> list[str]:
        return super().parse_own_args(context, _with_flag_for_each_scrape(words))

    def invoke(self, ctx: Any) -> Any:
        values = {each.name: ctx.params.pop(each.name) for each in self._shared}
        ctx.meta[_GIVEN] = {name: value for name, value in values.items() if value not in (None, (), [])}
        return super().invoke(ctx)


class TuneCommand(StudyCommand):
    flags = TuneFlags


class CheckCommand(StudyCommand):
    """The stored study fixes the load, so only the flags that say where to send it are offered."""

    flags = CheckFlags
    only = TARGET_FLAGS


def given_study(context: typer.Context) -> "Study":
    """The checked study that the command line describes."""
    from perwatt.study.flags import study_from

    flags = dict(context.meta[_GIVEN])
    file, knobs = flags.pop("file", None), flags.pop("knobs", [])
    return study_from(Path(file) if file else None, engine_command(context), knobs, flags)


def given_flags(context: typer.Context) -> dict[str, Any]:
    """Those of the shared flags that the command line has, by the names of their fields."""
    return dict(context.meta[_GIVEN])


def _with_flag_for_each_scrape(words: list[str]) -> list[str]:
    """`--traffic-of *.prom` gives several values, and Click takes only one for each flag."""
    spread: list[str] = []
    for word in words:
        more = spread[-2:-1] == ["--traffic-of"] and not word.startswith("-")
        spread += ["--traffic-of", word] if more and not word.endswith((".yaml", ".yml", ".json")) else [word]
    return spread
