"""What is wrong with an `engine.*` or `layout.*` knob for a given command, before anything starts."""

from collections.abc import Iterable
from difflib import get_close_matches

from perwatt.engines.command import Command
from perwatt.engines.flags import flag_name, same_flag
from perwatt.knobs.families import ENGINE, TENSOR_PARALLEL, short_name
from perwatt.records.errors import InputError

# The similarity of a typo of one or two letters. No real flag of vLLM or llama.cpp is this close to a tuned one.
_TYPO_SIMILARITY = 0.92


def check_engine_knob(command: Command, knob: str, others: Iterable[str]) -> None:
    """Any flag may be a knob, since only the engine knows them all. `others` are the study's knobs."""
    spec = command.spec
    if knob == TENSOR_PARALLEL and spec.tensor_parallel_flag is None:
        raise InputError(f"{knob}: {spec.kind} has no such setting. Try engine.split-mode or engine.tensor-split.")
    if (name := _flag_of(command, knob)) is None:
        return
    if name in ("host", "port", "uds"):
        raise InputError(f"{knob} can't be a knob: a trial always listens on loopback. Put it in the command.")
    for other in others:
        if other != knob and same_flag(name, _flag_of(command, other) or ""):
            raise InputError(f"The knobs {knob} and {other} both set --{name}. Keep one.")
    plain = name.removeprefix("no-").partition(".")[0]
    if plain not in (*spec.often_tuned, *spec.spellings.values(), *command.flags):
        for near in get_close_matches(plain.lower(), spec.often_tuned, n=1, cutoff=_TYPO_SIMILARITY):
            raise InputError(f'{knob}: {spec.kind} has no flag --{name}. Did you mean "engine.{near}"?')


def _flag_of(command: Command, knob: str) -> str | None:
    if ENGINE.owns(knob):
        return flag_name(command.spec, short_name(knob))
    return command.spec.tensor_parallel_flag if knob == TENSOR_PARALLEL else None
