"""What `default` stands for on a rig: the command's own flag, the engine's choice, or the GPU as it was found."""

import re
from typing import Any

from perwatt.engines.flags import flag_name
from perwatt.engines.known import ENGINES
from perwatt.knobs.families import CLOCK, ENGINE, LAYOUT, POWER_LIMIT, REPLICAS, TENSOR_PARALLEL, short_name
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import DEFAULT, UNSET, Settings, format_value

GIB = 2**30
_SUFFIXES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # as vLLM reads them


def since(facts: RigFacts, *version: int) -> bool:
    """Whether the engine is at least this version. An unknown version counts as recent."""
    found = re.match(r"[vb]?(\d+(?:\.\d+)*)", facts.version or "")
    numbers = tuple(map(int, found[1].split("."))) if found else ()
    return not any(numbers) or numbers[: len(version)] >= version


def knows_flags(facts: RigFacts) -> bool:
    """False for a server that was already running, and for a `--config` file inside a container."""
    return bool(facts.command or facts.simulated) and not ("config" in facts.flags and "docker" in facts.command)


def long_name(knob: str, facts: RigFacts) -> str:
    """`engine.np` is `engine.parallel`."""
    if not facts.engine or not ENGINE.owns(knob):
        return knob
    return ENGINE.knob(flag_name(ENGINES[facts.engine], short_name(knob)))


def changed_flags(settings: Settings, facts: RigFacts) -> dict[str, Any]:
    """The flags that these settings set or unset, by their long names."""
    flags = {short_name(long_name(knob, facts)): value for knob, value in ENGINE.part(settings).items()}
    width = LAYOUT.part(settings).get(TENSOR_PARALLEL)
    if width and facts.engine and (flag := ENGINES[facts.engine].tensor_parallel_flag):
        flags[flag] = width
    return flags


def flags_under(settings: Settings, facts: RigFacts) -> dict[str, Any]:
    """The command's flags under these settings."""
    return {flag: value for flag, value in (facts.flags | changed_flags(settings, facts)).items() if value != UNSET}


def typed(value: Any) -> Any:
    """A flag's text as a number (`8k` is 8000), or unchanged if it is not a number."""
    if isinstance(value, str) and (found := re.fullmatch(r"(-?\d{1,12}(?:\.\d+)?)([kKmM]?)", value)):
        number = float(found[1]) * _SUFFIXES[found[2]]
        return int(number) if number.is_integer() else number
    return value


def default_value(knob: str, facts: RigFacts) -> Any:
    """The value that `default` stands for, or None if only starting the engine would show it."""
    if ENGINE.owns(knob):
        return in_force(short_name(long_name(knob, facts)), {}, facts)
    if knob == TENSOR_PARALLEL:
        return typed(facts.flags.get("tensor-parallel-size") or facts.flags.get("tp-size") or 1)
    if knob == POWER_LIMIT:
        return min((gpu.power_limit_w for gpu in facts.gpus if gpu.power_limit_w), default=None)
    if knob == CLOCK:
        return min((gpu.max_sm_clock_mhz for gpu in facts.gpus if gpu.max_sm_clock_mhz), default=None)
    return facts.replicas if knob == REPLICAS else None


def replica_count(settings: Settings, facts: RigFacts) -> int:
    """The engine processes that run, whatever ranks each has."""
    return int(LAYOUT.part(settings).get(REPLICAS, facts.replicas))


def is_default(knob: str, value: Any, facts: RigFacts) -> bool:
    if value == DEFAULT:
        return True
    if ENGINE.owns(knob) and value == UNSET:
        name = short_name(long_name(knob, facts)).removeprefix("no-")
        return knows_flags(facts) and not any(flag.startswith(name) for flag in facts.flags)
    if knob == CLOCK:
        return False  # a lock at the top clock is not the same as no lock
    if knob == POWER_LIMIT:
        return bool(facts.gpus) and all(gpu.power_limit_w == value for gpu in facts.gpus)
    found = default_value(knob, facts)
    return found is not None and format_value(found) == format_value(typed(value))


def given(flag: str, settings: Settings, facts: RigFacts) -> Any:
    """The flag's value in the command under these settings, or None if the command does not set it."""
    return typed(flags_under(settings, facts).get(flag))


def in_force(flag: str, settings: Settings, facts: RigFacts) -> Any:
    value = given(flag, settings, facts)
    return engine_default(flag, facts) if value is None else value


def engine_default(flag: str, facts: RigFacts) -> Any:
    if not knows_flags(facts):
        return None
    if facts.engine == "vllm" and flag in ("max-num-batched-tokens", "max-num-seqs"):
        tokens, sequences = _vllm_batch_limits(facts) or (None, None)
        return sequences if flag == "max-num-seqs" else tokens
    if facts.engine == "vllm" and flag == "api-server-count":
        return in_force("data-parallel-size", {}, facts) if since(facts, 0, 15) else 1
    return ENGINES[facts.engine].defaults.get(flag) if facts.engine else None


def _vllm_batch_limits(facts: RigFacts) -> tuple[int, int] | None:
    """vLLM's default max-num-batched-tokens and max-num-seqs, which depend on the GPU's memory."""
    if not facts.gpus or not (memory := facts.gpus[0].memory_bytes) or "performance-mode" in facts.flags:
        return None
    name = facts.gpus[0].name.lower()
    if "gb10" in name and not (facts.simulated or since(facts, 0, 35)):
        return None if since(facts, 0, 31) else (8192, 1024)  # vLLM made the GB10 a special case after 0.30
    if memory >= 160 * GIB:
        return (16384, 1024) if since(facts, 0, 30) else None  # this tier came at some time between 0.10 and 0.30
    return (8192, 1024) if memory >= 70 * GIB and "a100" not in name and "gb10" not in name else (2048, 256)
