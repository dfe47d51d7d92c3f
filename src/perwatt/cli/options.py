"""The flags that `bench` and `tune` share: the flag form of a study."""

import functools
import inspect
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

# flag, the part of the study and the field that it sets, its value's name, help
_FLAGS = [
    ("url", "engine", "url", "URL", "A server that is running, with or without /v1."),
    ("simulate", "engine", "simulate", "GPU[:COUNT]", "Simulate vLLM on these cards, such as h100-sxm or a10:2."),
    ("nodes", "engine", "nodes", "N", "One engine spans so many hosts: simulated, or with --ray."),
    ("model", "engine", "model", "NAME", "The model to simulate (a name or a config.json), or to ask a server for."),
    ("kind", "engine", "kind", "ENGINE", "vllm, llama.cpp or sglang, where the command does not show it."),
    ("tokenizer", "engine", "tokenizer", "NAME", "Counts tokens where the server reports none."),
    ("start-timeout", "engine", "start_timeout_s", "TIME", "How long the engine may take to start. [default: 20m]"),
    ("rate", "class", "rate", "N|auto", "Requests a second, in an open loop. auto finds the highest that meets --slo."),
    ("concurrency", "class", "concurrency", "N", "Streams in a closed loop. [default: 8]"),
    ("trace", "class", "trace", "FILE", "Replay these arrival times and lengths."),
    ("speedup", "class", "speedup", "X", "Play the trace so many times faster."),
    ("arrivals", "class", "arrivals", "KIND", "poisson, bursty or constant. [default: poisson]"),
    ("prompt-tokens", "class", "prompt_tokens", "N", "A length, or a distribution in YAML. [default: 256]"),
    ("output-tokens", "class", "output_tokens", "N", "A length, or a distribution in YAML. [default: 128]"),
    ("prompts", "class", "prompts", "FILE", "Real prompts: text, JSON Lines, ShareGPT or OpenAI Batch."),
    ("shared-prefix", "class", "shared_prefix", "N", "So many of each prompt's tokens are the same."),
    ("turns", "class", "turns", "N", "Turns in each conversation."),
    ("api", "class", "api", "API", "chat or completions. [default: chat]"),
    ("slo", "class", "slo", "FIGURE=TIME,...", "Latency limits, such as ttft_p95=2s,tpot_p95=50ms."),
    ("duration", "study", "duration_s", "TIME", "The length of one run. [default: 60s]"),
    ("requests", "study", "requests", "N", "Measure exactly so many requests instead."),
    ("warmup", "study", "warmup_s", "TIME", "Load before the window opens; 0 for none. [default: 5s]"),
    ("settle", "study", "settle_s", "TIME", "Warm up for at most so much longer, until temperature levels off."),
    ("stall", "study", "stall_s", "TIME", "A stream that is silent for so long has failed. [default: 5m]"),
    ("seed", "study", "seed", "N", "Decides arrivals and lengths. [default: 0]"),
    ("processes", "study", "processes", "N", "Client processes. [default: as many as needed]"),
    ("goal", "study", "goal", "GOAL", "energy, throughput, or a latency such as ttft_p95 or chat.e2e_p99."),
    ("gpus", "study", "gpus", "0,1|UUIDS|none", "The cards to meter and control. [default: the engine's]"),
    ("dcgm", "study", "dcgm", "URL,...", "dcgm-exporters that meter cards on other hosts."),
    ("ray", "study", "ray", "ADDRESS", "A Ray cluster: for trials side by side, or one engine across its nodes."),
    ("price-per-kwh", "study", "price_per_kwh", "PRICE", "Adds the cost of a million tokens."),
]
_TUNE_FLAGS = [
    ("budget", "study", "budget_s", "TIME", "All the time that the study may take. [default: 2h]"),
    ("tolerance", "study", "tolerance", "SHARE", "How much worse any p95, or throughput, may get. [default: 10%]"),
    ("min-gain", "study", "min_gain", "SHARE", "The smallest gain that is worth a change. [default: 2%]"),
    (
        "trials-per-node",
        "study",
        "trials_per_node",
        "N",
        "With --ray: trials that may share a host's CPU. [default: 1]",
    ),
]
_SWITCHES = [("allow-live", "allow_live", "Go ahead although the server or a card is already busy.")]
_TUNE_SWITCHES = [("gpu-control", "gpu_control", "Let perwatt pick power limits and clocks to try.")]
_KNOB = typer.Option("--knob", metavar="KNOB=A,B", help="A knob and the values to try. May be repeated.")

Out = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Where results go. [default: a new one in perwatt-results/]")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout, and nothing else there.")]


def takes_study(*, tuning: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the study's flags. Its first parameter gets the checked Study that they make."""
    flags = _FLAGS + _TUNE_FLAGS * tuning
    switches = _SWITCHES + _TUNE_SWITCHES * tuning
    shared: dict[str, tuple[Any, Any]] = {
        # Typer adds the outer brackets.
        "file": (Annotated[Path | None, typer.Argument(metavar="STUDY] [-- COMMAND...", hidden=True)], None),
        **{f: (Annotated[str | None, typer.Option(f"--{n}", metavar=m, help=h)], None) for n, _, f, m, h in flags},
        **{f: (Annotated[bool, typer.Option(f"--{n}", help=h)], False) for n, f, h in switches},
        **({"knobs": (Annotated[list[str] | None, _KNOB], None)} if tuning else {}),
    }

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(context: typer.Context, **given: Any) -> None:
            from perwatt.cli.study_flags import Given, study_from

            values = [Given(f"--{n}", part, f, given.pop(f)) for n, part, f, _, _ in flags]
            values += [Given(f"--{n}", "study", f, given.pop(f) or None) for n, f, _ in switches]
            study = study_from(given.pop("file"), context.obj or (), values, given.pop("knobs", None) or [])
            command(study, **given)

        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            inspect.Parameter("context", keyword, annotation=typer.Context),
            *(inspect.Parameter(name, keyword, annotation=a, default=default) for name, (a, default) in shared.items()),
            *(own.replace(kind=keyword) for own in list(inspect.signature(command).parameters.values())[1:]),
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        del run.__wrapped__
        return run

    return decorate


def new_folder(command: str) -> Path:
    """A name under perwatt-results/ that is not taken. The folder is not made."""
    stem = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(folder for name in names if not (folder := Path("perwatt-results", name)).exists())
