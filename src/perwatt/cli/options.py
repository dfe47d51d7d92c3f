"""The flags that `bench`, `tune` and `sweep` share: the flag form of a study."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from perwatt.host.files import to_json
from perwatt.host.secrets import without_secrets

# A flag sets the study's key of the same name. Each has its value's name, None for a switch, and its help.
_FLAGS: dict[str, tuple[str | None, str]] = {
    "url": ("URL", "A server that is running, with or without /v1."),
    "from": ("FILE[:NAME]", "A Compose file, Kubernetes manifest, Helm values or systemd unit."),
    "simulate": ("GPU[:COUNT]", "Simulate vLLM on these GPUs, such as h100-sxm or a10:2."),
    "nodes": ("N", "One engine spans so many hosts: simulated, or with --ray."),
    "model": ("NAME", "The model to simulate (a name or a config.json), or to ask a server for."),
    "kind": ("ENGINE", "vllm, llama.cpp or sglang, where the command does not show it."),
    "tokenizer": ("NAME", "Counts tokens where the server reports none."),
    "start-timeout": ("TIME", "How long the engine may take to start. [default: 20m]"),
    "rate": ("N|auto", "Requests a second, in an open loop. auto finds the highest that meets --slo."),
    "concurrency": ("N", "Streams in a closed loop. [default: 8]"),
    "trace": ("FILE", "Replay these arrival times and lengths."),
    "traffic-of": ("URL|FILE...", "Send the lengths and the rate that a server's /metrics shows. It is only read."),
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
    "gpus": ("0,1|UUIDS|none", "The GPUs to meter and control. [default: the engine's]"),
    "dcgm": ("URL,...", "dcgm-exporters that meter GPUs on other hosts."),
    "ray": ("ADDRESS", "A Ray cluster: for trials side by side, or one engine across its nodes."),
    "price-per-kwh": ("PRICE", "Adds the cost of a million tokens."),
    "price-per-gpu-hour": ("PRICE", "Adds what the GPUs in use cost a day."),
    "peak-rate": ("N", "The busiest load in requests a second, where no trace shows it."),
    "allow-live": (None, "Go ahead although the server or a GPU is already busy."),
}
_TUNE_FLAGS: dict[str, tuple[str | None, str]] = {
    "budget": ("TIME", "All the time that the study may take. [default: 2h]"),
    "tolerance": ("SHARE", "How much worse any p95, or throughput, may get. [default: 10%]"),
    "min-gain": ("SHARE", "The smallest gain that is worth a change. [default: 2%]"),
    "trials-per-node": ("N", "With --ray: trials that may share a host's CPU. [default: 1]"),
    "gpu-control": (None, "Let perwatt pick power limits and clocks to try. [default: if simulated]"),
}
_TARGET_FLAGS = (
    *("url", "from", "simulate", "nodes", "model", "kind", "tokenizer", "start-timeout"),
    *("trace", "prompts", "gpus", "dcgm", "allow-live"),
)
_KNOB = typer.Option("--knob", metavar="KNOB=A,B", help="A knob and the values to try. May be repeated.")


def _set_verbose(asked: bool) -> None:
    from perwatt.report.console import output

    output.verbose = asked


Command = Callable[..., None]
Out = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Where results go. [default: a new one in perwatt-results/]")
]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KNOB=VALUE", help="Change a knob. May be repeated.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", callback=_set_verbose, help="Print all that there is, before the answer.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout, and nothing else there.")]


def takes_study(*, tuning: bool) -> Callable[[Command], Command]:
    """Give a command the study's flags. Its first parameter gets the checked Study that they make."""
    # Typer adds the outer brackets.
    shared: dict[str, Any] = {
        "file": Annotated[Path | None, typer.Argument(metavar="STUDY] [-- COMMAND...", hidden=True)]
    }
    shared |= _options(_FLAGS | _TUNE_FLAGS if tuning else _FLAGS)
    if tuning:
        shared["knobs"] = Annotated[list[str] | None, _KNOB]

    def study(command: Sequence[str], flags: dict[str, Any]) -> Any:
        from perwatt.cli.study_flags import study_from

        return study_from(flags.pop("file", None), command, flags.pop("knobs", []), flags)

    return _adding(shared, study)


def takes_target(command: Command) -> Command:
    """Give a command the flags of a target. Its first parameter gets a function that reads a stored study with them."""

    def reader(words: Sequence[str], flags: dict[str, Any]) -> Any:
        from perwatt.cli.study_flags import retargeted

        return lambda path: retargeted(path, words, flags)

    flags = {flag: _FLAGS[flag] for flag in _TARGET_FLAGS}
    flags["gpu-control"] = (None, "Whether to apply the stored power limit and clock. [default: if they were real]")
    return _adding(_options(flags), reader)(command)


def _options(flags: dict[str, tuple[str | None, str]]) -> dict[str, Any]:
    options = {}
    for flag, (metavar, help) in flags.items():
        names = f"--{flag}/--no-{flag}" if flag == "gpu-control" else f"--{flag}"
        option = typer.Option(names, metavar=metavar, help=help)
        name = "from_" if flag == "from" else flag.replace("-", "_")  # A keyword can't name a parameter.
        options[name] = Annotated[list[str] | None if metavar else bool | None, option]
    return options


def _adding(
    shared: dict[str, Any], first: Callable[[Sequence[str], dict[str, Any]], Any]
) -> Callable[[Command], Command]:
    """`first` makes the command's first argument, from the words after `--` and the shared flags that were given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(context: typer.Context, **given: Any) -> None:
            flags = {name: value for name in shared if (value := given.pop(name)) is not None}
            command(first(context.obj or (), flags), **given)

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
