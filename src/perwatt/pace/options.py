"""Which pace a request gets: the server's own, from its variables; the control file's; or the one that it asks for."""

import json
import math
import os
import re
import stat
from collections.abc import Mapping
from typing import NamedTuple

from perwatt.pace.rule import SLOWEST_S, period_of

PACE_VARIABLE = "PERWATT_PACE_MS"
FIXED_VARIABLE = "PERWATT_PACE_FIXED"
UNSTREAMED_VARIABLE = "PERWATT_PACE_UNSTREAMED"
CONTROL_VARIABLE = "PERWATT_PACE_CONTROL"
LARGEST_CONTROL_BYTES = 4096


class Options(NamedTuple):
    period_s: float = 0.0
    fixed: bool = False
    unstreamed: bool = False
    control_path: str | None = None

    def period_for(self, server_period_s: float, asked_ms: object, *, read_as_streamed: bool) -> float:
        own_s = server_period_s if read_as_streamed or self.unstreamed else 0.0
        return own_s if self.fixed else period_of(asked_ms, own_s)

    def __str__(self) -> str:
        whom = "every request" if self.unstreamed else "streamed requests without tools"
        pace = f"{self.period_s * 1000:g} ms a token for {whom}" if self.period_s else "full speed"
        exceptions = [] if self.fixed else ["a request asks for its own pace"]
        exceptions += [f"{self.control_path} sets another"] if self.control_path else []
        return f"{pace}, unless {' or '.join(exceptions)}" if exceptions else pace


def options_from(env: Mapping[str, str]) -> Options:
    asked = env.get(PACE_VARIABLE) or "0"
    if not re.fullmatch(r"\d+(\.\d*)?", asked) or float(asked) > SLOWEST_S * 1000:
        raise ValueError(f"{PACE_VARIABLE} is {asked!r}, and must be a number from 0 to {SLOWEST_S * 1000:g}.")
    return Options(
        period_s=float(asked) / 1000,
        fixed=env.get(FIXED_VARIABLE) == "1",
        unstreamed=env.get(UNSTREAMED_VARIABLE) == "1",
        control_path=env.get(CONTROL_VARIABLE) or None,
    )


class Control(NamedTuple):
    """A pace that replaces the server's own until it expires."""

    period_s: float
    expires: float  # in Unix seconds


NO_CONTROL = Control(0.0, -math.inf)


def read_control(path: str) -> Control:
    """Reads `{"tpot_ms": 25, "expires": UNIX_SECONDS}`. Anything else, or no file, gives NO_CONTROL."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a named pipe must not wait for a writer.
        try:
            found = os.fstat(descriptor)
            if not stat.S_ISREG(found.st_mode) or found.st_size > LARGEST_CONTROL_BYTES:
                return NO_CONTROL
            fields = json.loads(os.read(descriptor, LARGEST_CONTROL_BYTES))
        finally:
            os.close(descriptor)
        period_s, expires = period_of(fields["tpot_ms"], math.nan), fields["expires"]
        return Control(period_s, expires) if math.isfinite(period_s + expires) else NO_CONTROL
    except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return NO_CONTROL
