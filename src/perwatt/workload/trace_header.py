"""Which of a trace's columns hold what, and which of its rows are no traffic to replay."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from perwatt.inputs.files import plain_name
from perwatt.inputs.tables import PAGE, Header
from perwatt.records.errors import InputError

EXAMPLE = "timestamp, prompt_tokens and output_tokens"

# Names are given as `plain_name` writes them. Within each list, an earlier name wins.
_TIMES = """timestamp arrivaltime arrivedat arrival time datetime starttime start startedat requesttime receivedat
    createdat created sentat scheduled ts t offset timeoffset elapsed date""".split()  # noqa: SIM905
_UNITS = {"": None, "utc": None} | {
    prefix + name: seconds
    for names, seconds in [
        ("s sec secs seconds", 1.0),
        ("ms msec millis milliseconds", 1e-3),
        ("us micros microseconds", 1e-6),
        ("ns nanos nanoseconds unixnano", 1e-9),
        ("min minutes", 60.0),
    ]
    for name in names.split()
    for prefix in ("", "in")
}
_UNIT_OF = {time + unit: seconds for time in _TIMES for unit, seconds in _UNITS.items()} | {"ts": None, "seconds": 1.0}
# Logs use these for how long a request took as often as for when it came.
_MAY_BE_LATENCY = {time + unit for time in ("time", "requesttime", "t", "elapsed") for unit in _UNITS} | {"seconds"}
_SIZES = ("tokens", "length", "len", "toks", "tokencount", "size")


def _length_names(sides: str, others: str) -> list[str]:
    side_first = [n + side + size for side in sides.split() for size in _SIZES for n in ("", "num", "n")]
    return side_first + [word + side for word in ("tokens", "nativetokens") for side in sides.split()] + others.split()


def _ranked(names: Iterable[str]) -> dict[str, int]:
    return {name: rank for rank, name in enumerate(dict.fromkeys(names))}


_REQUIRED = {
    "a time": _ranked(_UNIT_OF),
    "a prompt length": _ranked(_length_names("prompt input context request prefill in", "isl input prompt in")),
    "an output length": _ranked(
        _length_names(
            "output completion generated response decode generation out", "osl output completion out maxtokens"
        )
    ),
}
_CACHE_READ = "cachereadinputtokens cachereadinputtokencount cachereadtokens"
_CACHE_WRITTEN = "cachecreationinputtokens cachewriteinputtokens cachewriteinputtokencount cachecreationtokens"
_CACHED = f"""cachedtokens cachedprompttokens cachedinputtokens tokenscached nativetokenscached promptcachehittokens
    cachedcontenttokencount numcachedtokens {_CACHE_READ}"""
_RATE = re.compile(r"\w*(?:req(?:uest)?s?(?:per\w+|rate|count|total|s|sec|min)|rps|qps|rpm|qpm)|rate|count|calls")

_CLOCK = re.compile(r"\d\d?:\d\d(?::\d\d)?\b.*")
_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/. ](?:\d\d?|[A-Za-z]{3,9})[-/. ]\d\d|[A-Za-z]{3,9} \d\d?,? \d{4}")
_MOMENT = re.compile(r"\d:\d\d|^[12]\d{9}")  # a time of day, or Unix time
_DAY_NAME = re.compile(r"\w*date(?:utc)?|day|ds")

_STATUS = "status statuscode httpstatus responsecode"
_FAILED = r"fail.*|error.*|unfinished|cancel+ed|abort(?:ed)?|time[d _-]*out|rejected|[345]\d\d\b.*"
_NO_CHAT = r".*(?:embed|rerank|moderation|image|speech|transcri|audio|tokenize).*"
# By a column's name, the values that mark a request as one that never reached the engine as a chat, or not whole.
_LEFT_OUT = {
    name: re.compile(values, re.I)
    for names, values in [
        (f"{_STATUS} state outcome", _FAILED),
        ("measured success succeeded ok", "false|f|no|0"),
        ("cachehit cached iscached fromcache cachestatus failed iserror cancelled canceled", "true|t|yes|hit"),
        ("calltype requesttype type object operation genaioperationname endpoint route path url api", _NO_CHAT),
    ]
    for name in names.split()
}


class Positions(NamedTuple):
    """Where each value stands in a row. None is a column that the trace lacks."""

    time: int
    prompt: int
    output: int
    day: int | None  # if the time's column holds only the time of day
    page_time: int | None  # when the group of requests around this one began, such as a subagent's
    hash_ids: int | None
    block_tokens: int | None
    session: int | None  # `hash_ids` are comparable only within one
    cached: int | None  # tokens served from the prefix cache, which the prompt's length includes
    cache_read: int | None  # the same, where the prompt's length leaves them out
    cache_written: int | None  # likewise left out of the prompt's length
    token_source: int | None
    rate: int | None  # a rate or count of requests, which a log of single requests has no use for


class Layout(NamedTuple):
    positions: Positions
    names: dict[str, str]  # by field of Positions, the column's name as written
    unit_s: float | None  # of the time, if its name gives one
    date_column: str | None  # a column of dates, beside a time that may be a latency


@functools.lru_cache(maxsize=4096)
def _aliases(name: str) -> tuple[str, ...]:
    """The plain name, and each of its dotted endings: `gen_ai.usage.input_tokens` is also `input_tokens`."""
    parts = [] if name.startswith(PAGE) else name.split(".")[-8:]
    return tuple(plain_name(".".join(parts[at:])) for at in range(len(parts)))


def _matching(header: Header, ranks: dict[str, int]) -> list[str]:
    """The columns with one of these names, best first. Among equal names, the least nested one is best."""
    found = [(ranks[a], depth, name) for name in header for depth, a in enumerate(_aliases(name)) if a in ranks]
    return [name for *_, name in sorted(found, key=lambda match: match[:2])]


def _known_as(name: str, names: Iterable[str]) -> str | None:
    return next((alias for alias in _aliases(name) if alias in names), None)


@functools.lru_cache(maxsize=256)
def count_required(header: Header) -> int:
    """How many of the three columns that a trace needs are there."""
    return sum(bool(_matching(header, ranks)) for ranks in _REQUIRED.values())


def layout_of(header: Header, first_row: Sequence[Any], where: str) -> Layout:
    found = {what: _matching(header, ranks) for what, ranks in _REQUIRED.items()}
    if missing := [what for what, names in found.items() if not names]:
        has = ", ".join(name[:30] for name in header[:12] if not name.startswith(PAGE))
        raise InputError(f"{where} has no column with {' or '.join(missing)}, only: {has}. Name them {EXAMPLE}.")
    cell = dict.fromkeys(header, "") | {n: str(v)[:100].strip() for n, v in zip(header, first_row, strict=False)}
    times, prompts, outputs = found.values()

    def is_doubtful(name: str) -> bool:
        is_day = _DATE.match(cell[name]) or plain_name(name) == "date"
        is_nested = plain_name(name) not in _UNIT_OF
        return bool(plain_name(name) in _MAY_BE_LATENCY or is_day or is_nested) and not _MOMENT.search(cell[name])

    def holds_length(name: str) -> bool:
        return not re.search("[a-df-z[]", cell[name], re.I)

    time = min(times, key=lambda name: (is_doubtful(name), plain_name(name) not in _UNIT_OF))
    required = {"time": time, "prompt": max(prompts, key=holds_length), "output": max(outputs, key=holds_length)}
    for name in required.values():
        if sum(_aliases(other)[:1] == _aliases(name)[:1] for other in header) > 1:
            raise InputError(f'{where} has two columns named "{name}". Rename or remove one.')
    others = tuple(name for name in header if name not in required.values() and not name.startswith(PAGE))
    dates = [name for name in others if _DATE.match(cell[name])]
    days = [name for name in others if _DAY_NAME.fullmatch(plain_name(name)) and re.search(r"\d", cell[name])] or dates
    optional = {
        "day": days[0] if days and _CLOCK.fullmatch(cell[time]) else None,
        "page_time": PAGE + time,
        "token_source": _first(others, "tokensource"),
        "rate": next((name for name in others if _RATE.fullmatch(plain_name(name))), None),
        **_prefix_columns(others, cell),
        **_cache_columns(others, required["prompt"]),
    }
    names = required | {field: name for field, name in optional.items() if name is not None and name in header}
    positions: list[Any] = [header.index(names[field]) if field in names else None for field in Positions._fields]
    unit_s = _UNIT_OF[_known_as(time, _UNIT_OF) or ""]
    return Layout(Positions(*positions), names, unit_s, dates[0] if dates and is_doubtful(time) else None)


def _first(header: Header, names: str) -> str | None:
    return next(iter(_matching(header, _ranked(names.split()))), None)


def _prefix_columns(header: Header, cell: dict[str, str]) -> dict[str, str | None]:
    """An agent's trace lists one session's requests on a page, which gives their block size and numbers their ids."""
    return {
        "hash_ids": _first(header, "hashids"),
        "block_tokens": _first(header, "blocktokens blocksize") or f"{PAGE}block_size",
        "session": None if cell.get(f"{PAGE}hash_id_scope") == "global" else f"{PAGE}id",
    }


def _cache_columns(header: Header, prompt: str) -> dict[str, str | None]:
    """In the Messages API, `input_tokens` leaves out the tokens that were read from the cache or written to it.

    OpenAI's `prompt_tokens` and OpenTelemetry's `gen_ai.usage.input_tokens` include them.
    """
    read, written = _first(header, _CACHE_READ), _first(header, _CACHE_WRITTEN)
    if (read or written) and _known_as(prompt, ("inputtokens", "inputtokencount")) and "gen_ai" not in prompt:
        return {"cache_read": read, "cache_written": written}
    return {"cached": _first(header, _CACHED)}


def marks_in(header: Header) -> list[tuple[int, str]]:
    """The position and plain name of each column that can mark a row as left out. Only a status may be nested."""
    statuses = _STATUS.split()
    names = ((at, _known_as(name, statuses) or "".join(_aliases(name)[:1])) for at, name in enumerate(header))
    return [(at, name) for at, name in names if name in _LEFT_OUT]


@functools.lru_cache(maxsize=4096)
def is_left_out(name: str, value: str) -> bool:
    return bool(_LEFT_OUT[name].fullmatch(value.strip()))
