import json
import logging
import signal
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from perwatt.cli.options import Json, urls_and_file
from perwatt.records.errors import InputError
from perwatt.records.settings import without
from perwatt.records.units import parse_pairs


def _flag(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def route(
    context: typer.Context,
    words: Annotated[list[str] | None, typer.Argument(metavar="[ROUTER.yaml]", hidden=True)] = None,
    backend: Annotated[list[str] | None, _flag("URL", "A replica, with or without /v1. May be repeated.")] = None,
    port: Annotated[str | None, _flag("N", "Where to listen; 0 takes a free port. [default: 9000]")] = None,
    host: Annotated[str | None, _flag("ADDRESS", "0.0.0.0 opens it to other machines. [default: 127.0.0.1]")] = None,
    policy: Annotated[str | None, _flag("NAME", "least-load (default), round-robin, length, affinity, gather.")] = None,
    slo: Annotated[str | None, _flag("METRIC=TIME,...", "For gather. [default: ttft_p95=1s,tpot_p95=50ms]")] = None,
    window: Annotated[str | None, _flag("TIME", "The longest hold. Alone, it implies length. [default: 3ms]")] = None,
    max_in_flight: Annotated[str | None, _flag("N", "Requests at each replica; the rest wait here.")] = None,
    max_queue: Annotated[str | None, _flag("N", "Waiting requests; beyond it, 429. [default: 4096]")] = None,
    max_body_mb: Annotated[str | None, _flag("MB", "The largest request; beyond it, 413. [default: 32]")] = None,
    priority_below: Annotated[str | None, _flag("TOKENS", "Give shorter prompts high priority.")] = None,
    engine: Annotated[str | None, _flag("KIND", "vllm or sglang, for priority's sign. [default: ask]")] = None,
    record: Annotated[Path | None, _flag("FILE.csv", "Write the traffic as a trace, with no text in it.")] = None,
    reload: Annotated[bool, typer.Option("--reload", help="Follow changes to ROUTER.yaml.")] = False,
    as_json: Json = False,
) -> None:
    """Put one OpenAI-compatible address before one or more replicas. Flags outrank the file."""
    from perwatt.router.config import load_config
    from perwatt.router.proxy import log
    from perwatt.router.serve import serve

    backends, file = urls_and_file(backend, words, "router.yaml")
    # Every other flag sets the file's key of the same name.
    flags = without(context.params, "words", "backend", "slo", "record", "reload", "as_json")
    flags["backends"] = backends or None
    limits = {"slo": parse_pairs(slo)} if slo else {}
    if reload and not file:
        raise InputError("--reload follows a file: give a router.yaml that lists the `backends`.")
    load = partial(load_config, file, flags | limits)
    config = load()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)

    def on_ready(url: str) -> None:
        log.info(f"Listening on {url} with the policy {config.chosen_policy}, for {', '.join(config.backends)}")
        if as_json:
            ready = {"format": 1, "url": url, "policy": config.chosen_policy, "backends": config.backends}
            print(json.dumps(ready), flush=True)

    if serve(config, on_ready, record, (file, load) if file and reload else None) != signal.SIGTERM:
        raise KeyboardInterrupt
