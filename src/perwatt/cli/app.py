"""The `perwatt` command: it gathers the subcommands, and turns errors into messages and exit statuses."""

import importlib
import io
import os
import pkgutil
import sys
from contextlib import suppress
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from perwatt.cli import commands
from perwatt.host.files import error_of
from perwatt.host.secrets import redact
from perwatt.host.signals import interrupt_on_signals
from perwatt.records.errors import PerwattError

INTERRUPTED = 130
STEPS = {
    "Find what you would save": ("audit", "doctor", "bench", "sweep"),
    "Prove which settings hold": ("tune", "govern", "report"),
    "Run, and see that it still saves": ("pace", "watch", "check", "route", "feed", "restore"),
}


class InSteps(TyperGroup):
    """Lists the commands in the order in which an operator meets them."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for step, names in STEPS.items():
            with formatter.section(step):
                formatter.write_dl([(name.ljust(width), self.commands[name].short_help) for name in names])


app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    cls=InSteps,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
# Each module in `commands` has a function of its own name. One that takes shared flags names their class `Command`.
for _found in pkgutil.iter_modules(commands.__path__):
    _module = importlib.import_module(f"{commands.__name__}.{_found.name}")
    _function = getattr(_module, _found.name)
    app.command(cls=getattr(_module, "Command", None), short_help=_function.__doc__.partition("\n")[0])(_function)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"perwatt {version('perwatt')}")
        raise typer.Exit


@app.callback()
def perwatt(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Fewer joules per token from your LLM server, at the latency that it has now."""


def main() -> None:
    interrupt_on_signals()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # ASCII only means that no locale was set
            stream.reconfigure(encoding="utf-8" if stream.encoding == "ascii" else None, errors="replace")
    try:
        try:
            app(prog_name="perwatt")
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
