"""The `perwatt` command: it gathers the subcommands, and turns errors into messages and exit statuses."""

import importlib
import io
import os
import pkgutil
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from perwatt.cli import commands
from perwatt.host.files import error_of
from perwatt.host.secrets import redact
from perwatt.host.signals import interrupt_on_signals
from perwatt.records.errors import InputError, PerwattError

INTERRUPTED = 130
_PROGRAMS = ("vllm", "llama-server", "sglang", "docker", "podman", "python", "python3")
_TAKE_ENGINE = ("bench", "tune", "sweep", "check", "pace")  # its command, after --
_SWITCHES = (
    "--json",
    "--verbose",
    "--markdown",
    "--no-gpu-control",
    "--dry-run",
    "--allow-live",
    "--gpu-control",
    "--fixed",
    "--unstreamed",
)

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _module in pkgutil.iter_modules(commands.__path__):
    _command = getattr(importlib.import_module(f"{commands.__name__}.{_module.name}"), _module.name)
    app.command(short_help=_command.__doc__.partition("\n")[0])(_command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"perwatt {version('perwatt')}")
        raise typer.Exit


@app.callback()
def perwatt(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Fewer joules per token from your LLM server, with tail latency flat."""


def _refuse_command_without_dashes(words: list[str]) -> None:
    for before, word in pairwise(words if words and words[0] in _TAKE_ENGINE else []):
        takes_value = before.startswith("--") and "=" not in before and before not in _SWITCHES
        is_result = words[0] == "check" and Path(word).is_dir()  # such as results/vllm
        if not takes_value and not is_result and word.rpartition("/")[2] in _PROGRAMS:
            own = "TIME [FLAGS]" if words[0] == "pace" else "[FLAGS]"
            raise InputError(f"Put -- before the engine's command: perwatt {words[0]} {own} -- {word} ...")


def _with_flag_for_each_scrape(words: list[str]) -> list[str]:
    """`--traffic-of *.prom` gives several values, and Click takes one a flag."""
    spread: list[str] = []
    for word in words:
        more = spread[-2:-1] == ["--traffic-of"] and not word.startswith("-")
        spread += ["--traffic-of", word] if more and not word.endswith((".yaml", ".yml", ".json")) else [word]
    return spread


def main() -> None:
    interrupt_on_signals()
    # Click would hand over the engine's command as one more positional argument, not told apart from a study file.
    words = sys.argv[1:]
    split = words.index("--") if "--" in words and words[0] in _TAKE_ENGINE else len(words)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # ASCII only means that no locale was set
            stream.reconfigure(encoding="utf-8" if stream.encoding == "ascii" else None, errors="replace")
    try:
        try:
            _refuse_command_without_dashes(words[:split])
            app(_with_flag_for_each_scrape(words[:split]), prog_name="perwatt", obj=tuple(words[split + 1 :]))
        finally:
            print(end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would try its output again as it exits.
        _fail(error_of(error))
    except PerwattError as error:
        _fail(error)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _fail(error: PerwattError) -> NoReturn:
    from perwatt.wording.phrases import printable

    with suppress(OSError):
        print(printable(redact(str(error))), file=sys.stderr)
    sys.exit(error.exit_status)
