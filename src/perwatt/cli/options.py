"""The flags that `bench` and `tune` share: the flag form of a study."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from perwatt.system.files import to_json
from perwatt.system.secrets import without_secrets

# A flag sets the study's key of the same name. Each has its value's name, None for a switch, and its help.
_FLAGS: dict[str, tuple[str | None, str]] = {
    "url": ("URL", "A server that is running, with or without /v1."),
    "simulate": ("GPU[:COUNT]", "Simulate vLLM on these cards, such as h100-sxm or a10:2."),
    "nodes": ("N", "One engine spans so many hosts: simulated, or with --ray."),
    "model": ("NAME", "The model to simulate (a name or a config.json), or to ask a server for."),
    "kind": ("ENGINE", "vllm, llama.cpp or sglang, where the command does not show it."),
    "tokenizer": ("NAME", "Counts tokens where the server reports none."),
    "start-timeout": ("TIME", "How long the engine may take to start. [default: 20m]"),
    "rate": ("N|auto", "Requests a second, in an open loop. auto finds the highest that meets --slo."),
    "concurrency": ("N", "Streams in a closed loop. [default: 8]"),
    "trace": ("FILE", "Replay these arrival times and lengths."),
    "speedup": ("X", "Play the trace so many times faster."),
    "arrivals": ("KIND", "poisson, bursty or constant. [default: poisson]"),
    "prompt-tokens": ("N", "A length, or a distribution in YAML. [default: 256]"),
    "output-tokens": ("N", "A length, or a distribution in YAML. [default: 128]"),
    "prompts": ("FILE", "Real prompts: text, JSON Lines, ShareGPT or OpenAI Batch."),
    "shared-prefix": ("N", "So many of each prompt's tokens are the same."),
    "turns": ("N", "Turns in each conversation."),
    "api": ("API", "chat or completions. [default: chat]"),
    "slo": ("FIGURE=TIME,...", "Latency limits, such as ttft_p95=2s,tpot_p95=50ms,e2e_p95=none."),
    "duration": ("TIME", "The length of one run. [default: 60s]"),
    "requests": ("N", "Measure exactly so many requests instead."),
    "warmup": ("TIME", "Load before the window opens; 0 for none. [default: 5s]"),
    "settle": ("TIME", "Warm up for at most so much longer, until temperature levels off."),
    "stall": ("TIME", "A stream that is silent for so long has failed. [default: 5m]"),
    "seed": ("N", "Decides arrivals and lengths. [default: 0]"),
    "processes": ("N", "Client processes. [default: as many as needed]"),
    "goal": ("GOAL", "energy, throughput, or a latency such as ttft_p95 or chat.e2e_p99."),
    "gpus": ("0,1|UUIDS|none", "The cards to meter and control. [default: the engine's]"),
    "dcgm": ("URL,...", "dcgm-exporters that meter cards on other hosts."),
    "ray": ("ADDRESS", "A Ray cluster: for trials side by side, or one engine across its nodes."),
    "price-per-kwh": ("PRICE", "Adds the cost of a million tokens."),
    "price-per-gpu-hour": ("PRICE", "Adds what the cards in use cost a day."),
    "peak-rate": ("N", "The busiest load in requests a second, where no trace shows it."),
    "allow-live": (None, "Go ahead although the server or a card is already busy."),
}
_TUNE_FLAGS: dict[str, tuple[str | None, str]] = {
    "budget": ("TIME", "All the time that the study may take. [default: 2h]"),
    "tolerance": ("SHARE", "How much worse any p95, or throughput, may get. [default: 10%]"),
    "min-gain": ("SHARE", "The smallest gain that is worth a change. [default: 2%]"),
    "trials-per-node": ("N", "With --ray: trials that may share a host's CPU. [default: 1]"),
    "gpu-control": (None, "Let perwatt pick power limits and clocks to try. [default: if simulated]"),
}
_KNOB = typer.Option("--knob", metavar="KNOB=A,B", help="A knob and the values to try. May be repeated.")

Out = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Where results go. [default: a new one in perwatt-results/]")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout, and nothing else there.")]


def takes_study(*, tuning: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the study's flags. Its first parameter gets the checked Study that they make."""
    flags = _FLAGS | _TUNE_FLAGS if tuning else _FLAGS
    # Typer adds the outer brackets.
    shared: dict[str, Any] = {
        "file": Annotated[Path | None, typer.Argument(metavar="STUDY] [-- COMMAND...", hidden=True)]
    }
    for flag, (metavar, help) in flags.items():
        names = f"--{flag}/--no-{flag}" if flag == "gpu-control" else f"--{flag}"
        option = typer.Option(names, metavar=metavar, help=help)
        shared[flag.replace("-", "_")] = Annotated[list[str] | None if metavar else bool | None, option]
    if tuning:
        shared["knobs"] = Annotated[list[str] | None, _KNOB]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(context: typer.Context, **given: Any) -> None:
            from perwatt.cli.study_flags import study_from

            values = {name: value for name in shared if (value := given.pop(name)) is not None}
            study = study_from(values.pop("file", None), context.obj or (), values.pop("knobs", []), values)
            command(study, **given)

        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            inspect.Parameter("context", keyword, annotation=typer.Context),
            *(inspect.Parameter(name, keyword, annotation=kind, default=None) for name, kind in shared.items()),
            *(own.replace(kind=keyword) for own in list(inspect.signature(command).parameters.values())[1:]),
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        del run.__wrapped__
        return run

    return decorate


def print_json(value: Any) -> None:
    typer.echo(to_json(without_secrets(value)), nl=False)


def urls_and_files(urls: list[str] | None, words: list[str] | None) -> tuple[list[str], list[Path]]:
    """`--url A B` hands B over as an argument, among the files."""
    more = [word for word in words or [] if "://" in word]
    return [*(urls or []), *more], [Path(word) for word in words or [] if word not in more]
