"""Which of a trace's columns hold what, and which of its rows are no traffic to replay."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from perwatt.records.errors import InputError
from perwatt.workload.files import plain_name

EXAMPLE = "timestamp, prompt_tokens and output_tokens"

# Within each list, an earlier name wins.
_TIMES = """timestamp arrivaltime arrivedat arrival time datetime starttime start startedat requesttime receivedat
    createdat created sentat scheduled ts t offset timeoffset elapsed date""".split()  # noqa: SIM905
_UNITS = {"": None, "utc": None} | {
    prefix + name: seconds
    for names, seconds in [
        ("s sec secs seconds", 1.0),
        ("ms msec millis milliseconds", 1e-3),
        ("us micros microseconds", 1e-6),
        ("ns nanos nanoseconds", 1e-9),
        ("min minutes", 60.0),
    ]
    for name in names.split()
    for prefix in ("", "in")
}
UNIT_OF = {time + unit: seconds for time in _TIMES for unit, seconds in _UNITS.items()} | {"ts": None, "seconds": 1.0}
# Logs use these for how long a request took as often as for when it came.
_MAY_BE_LATENCY = {time + unit for time in ("time", "requesttime", "t", "elapsed") for unit in _UNITS} | {"seconds"}
_SIZES = ("tokens", "length", "len", "toks", "tokencount", "size")


def _length_names(sides: str, others: str) -> list[str]:
    return [n + side + size for side in sides.split() for size in _SIZES for n in ("", "num", "n")] + others.split()


_NAMES = {
    "a time": list(UNIT_OF),
    "a prompt length": _length_names("prompt input context request prefill in", "tokensin isl input prompt"),
    "an output length": _length_names(
        "output completion generated response decode generation out", "tokensout osl output maxtokens"
    ),
}
_CLOCK = re.compile(r"\d\d?:\d\d(?::\d\d)?\b.*")
_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/. ](?:\d\d?|[A-Za-z]{3,9})[-/. ]\d\d|[A-Za-z]{3,9} \d\d?,? \d{4}")
_MOMENT = re.compile(r"\d:\d\d|^[12]\d{9}")  # a time of day, or Unix time
_DAY_NAME = re.compile(r"\w*date(?:utc)?|day|ds")

_FAILED = r"fail.*|error.*|unfinished|cancel+ed|abort(?:ed)?|time[d _-]*out|rejected|[345]\d\d\b.*"
_NO_CHAT = r".*(?:embed|rerank|moderation|image|speech|transcri|audio|tokenize).*"
# By a column's name, the values that mark a request as one that never reached the engine as a chat, or not whole.
_LEFT_OUT = {
    name: re.compile(values, re.I)
    for names, values in [
        ("status statuscode httpstatus responsecode state outcome", _FAILED),
        ("measured success succeeded ok", "false|f|no|0"),
        ("cachehit cached iscached fromcache cachestatus failed iserror", "true|t|yes|hit"),
        ("calltype requesttype type object operation endpoint route path url api", _NO_CHAT),
    ]
    for name in names.split()
}


class Layout(NamedTuple):
    """Positions in a row. None is a column that the trace lacks."""

    time: int
    prompt: int
    output: int
    day: int | None  # where the time's column holds only the time of day
    hash_ids: int | None
    block_tokens: int | None
    names: tuple[str, str, str]  # of the first three, as written
    rival: str | None  # a column of dates, beside a time that may be a latency


def recognised(header: Sequence[str]) -> dict[str, list[str]]:
    """For each of the three that a trace needs, the names that could be it, the likeliest first."""
    written = {plain_name(name): name for name in reversed(header)}
    found = {what: [written[name] for name in names if name in written] for what, names in _NAMES.items()}
    return {what: names for what, names in found.items() if names}


def layout_of(header: Sequence[str], first_row: Sequence[Any], where: str) -> Layout:
    found, plain = recognised(header), [plain_name(name) for name in header]
    if missing := [what for what in _NAMES if what not in found]:
        has = ", ".join(name[:30] for name in header[:12])
        raise InputError(f"{where} has no column with {' or '.join(missing)}, only: {has}. Name them {EXAMPLE}.")
    cell = dict.fromkeys(header, "") | {n: str(v).strip()[:100] for n, v in zip(header, first_row, strict=False)}
    times, prompts, outputs = found.values()

    def is_doubtful(name: str) -> bool:
        is_day = _DATE.match(cell[name]) or plain_name(name) == "date"
        return (plain_name(name) in _MAY_BE_LATENCY or bool(is_day)) and not _MOMENT.search(cell[name])

    def holds_length(name: str) -> bool:
        return not re.search("[a-df-z]", cell[name], re.I)

    time = min(times, key=is_doubtful)
    names = (time, max(prompts, key=holds_length), max(outputs, key=holds_length))
    for name in names:
        if plain.count(plain_name(name)) > 1:
            raise InputError(f'{where} has two columns named "{name}". Rename or remove one.')
    others = [name for name in header if name not in names]
    dates = [name for name in others if _DATE.match(cell[name])]
    days = [name for name in others if _DAY_NAME.fullmatch(plain_name(name)) and re.search(r"\d", cell[name])] or dates
    return Layout(
        time=header.index(names[0]),
        prompt=header.index(names[1]),
        output=header.index(names[2]),
        day=header.index(days[0]) if days and _CLOCK.fullmatch(cell[time]) else None,
        hash_ids=plain.index("hashids") if "hashids" in plain else None,
        block_tokens=plain.index("blocktokens") if "blocktokens" in plain else None,
        names=names,
        rival=dates[0] if dates and is_doubtful(time) else None,
    )


def marks_in(header: Sequence[str]) -> list[tuple[int, str]]:
    """The position and plain name of each column that can mark a row as left out."""
    return [(at, plain_name(name)) for at, name in enumerate(header) if plain_name(name) in _LEFT_OUT]


@functools.lru_cache(maxsize=4096)
def is_left_out(name: str, value: str) -> bool:
    return bool(_LEFT_OUT[name].fullmatch(value.strip()))
