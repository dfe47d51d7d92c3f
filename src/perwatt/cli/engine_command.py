"""The engine's own command, which follows `--` on perwatt's command line."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from perwatt.records.errors import InputError

_PROGRAMS = ("vllm", "llama-server", "sglang", "docker", "podman", "python", "python3")
_WORDS = "perwatt.engine_command"  # the key in the context's `meta`


class TakesEngineCommand(TyperCommand):
    """Click would pass the words after `--` as positional arguments, and could not tell them from a study file."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta[_WORDS] = tuple(args[split + 1 :])
        if not ctx.resilient_parsing:  # Shell completion parses unfinished lines.
            self._refuse_command_without_dashes(args[:split])
        return self.parse_own_args(ctx, args[:split])

    def parse_own_args(self, context: Any, words: list[str]) -> list[str]:
        return super().parse_args(context, words)

    def _refuse_command_without_dashes(self, words: list[str]) -> None:
        options = [each for each in self.params if isinstance(each, TyperOption)]
        switches = {name for each in options if each.is_flag for name in (*each.opts, *each.secondary_opts)}
        for before, word in pairwise(["", *words]):
            is_value = before.startswith("--") and "=" not in before and before not in switches
            is_result = self.name == "check" and Path(word).is_dir()  # such as results/vllm
            if not is_value and not is_result and word.rpartition("/")[2] in _PROGRAMS:
                own = "TIME [FLAGS]" if self.name == "pace" else "[FLAGS]"
                raise InputError(f"Put -- before the engine's command: perwatt {self.name} {own} -- {word} ...")


def engine_command(context: typer.Context) -> tuple[str, ...]:
    return tuple(context.meta[_WORDS])
