"""The two `gpu.*` knobs, and the values that a GPU takes for them."""

from collections.abc import Sequence
from typing import Any

from perwatt.knobs.families import CLOCK, POWER_LIMIT
from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.gpu import Gpu
from perwatt.records.settings import DEFAULT, format_value

UNITS = {POWER_LIMIT: "W", CLOCK: "MHz"}
LOWEST_CLOCK_MHZ = 100  # for a GPU that lists no clocks, as a GB10: below this, the user meant GHz


def range_of(knob: str, gpu: Gpu) -> tuple[float, float] | None:
    """None where the GPU has no such control."""
    if knob == CLOCK:
        return (gpu.min_sm_clock_mhz or LOWEST_CLOCK_MHZ, gpu.max_sm_clock_mhz) if gpu.max_sm_clock_mhz else None
    if gpu.power_limit_w and gpu.min_power_limit_w and gpu.max_power_limit_w:
        return gpu.min_power_limit_w, gpu.max_power_limit_w
    return None


def supported(gpus: Sequence[Gpu]) -> tuple[str, ...]:
    return tuple(knob for knob in UNITS if gpus and all(range_of(knob, gpu) for gpu in gpus))


def check_value(knob: str, value: Any, gpus: Sequence[Gpu]) -> None:
    """Raise InputError unless every one of the GPUs takes the value."""
    if knob not in UNITS:
        raise InputError(f'There is no knob "{knob}". {did_you_mean(knob, UNITS)}')
    if value == DEFAULT:
        return
    unit, where = UNITS[knob], f"{knob}={format_value(value)}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError(f"{where}: give a plain number of {unit}, such as {120 if knob == POWER_LIMIT else 1200}.")
    for gpu in gpus:
        if (limits := range_of(knob, gpu)) is None:
            others = "".join(f" Try {other}." for other in supported([gpu]))
            raise InputError(f"{where}: {gpu.label} does not support this knob.{others}")
        if not limits[0] <= value <= limits[1]:
            raise InputError(f"{where}: {gpu.label} takes {limits[0]:g} to {limits[1]:g} {unit}.")
    if knob == CLOCK and value != int(value):
        raise InputError(f"{where}: give a whole number of {unit}.")
