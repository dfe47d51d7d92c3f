"""Traces: a time and two lengths for each request, in CSV, TSV or JSON Lines."""

import csv
import itertools
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from perwatt.records.errors import InputError
from perwatt.records.load import MAX_TOKENS
from perwatt.system import cells
from perwatt.workload import files
from perwatt.workload.files import plain_name

MAX_MB = 256
BLOCK_TOKENS = 512  # of each of Mooncake's hash_ids
HEADER_WITHIN_LINES = 50

# Within each list, an earlier name wins.
_TIMES = """timestamp arrivaltime arrivedat arrival time datetime starttime start requesttime createdat created sentat
    scheduled ts t offset timeoffset elapsed date""".split()  # noqa: SIM905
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
_UNIT_OF = {time + unit: seconds for time in _TIMES for unit, seconds in _UNITS.items()} | {"ts": None, "seconds": 1.0}
_SIZES = ("tokens", "length", "len", "toks", "tokencount", "size")


def _length_names(sides: str, others: str) -> list[str]:
    return [n + side + size for side in sides.split() for size in _SIZES for n in ("", "num", "n")] + others.split()


_NAMES = {
    "a time": list(_UNIT_OF),
    "a prompt length": _length_names("prompt input context request prefill in", "tokensin isl input prompt"),
    "an output length": _length_names(
        "output completion generated response decode generation out", "tokensout osl output maxtokens"
    ),
}
# As in the requests.csv that `bench` writes.
_NOT_REPLAYED = (("measured", "false"), ("status", "failed"), ("status", "unfinished"))
_TOTALS = ("total", "totals", "sum", "grand total")
_MOONCAKE = ("timestamp", "inputlength", "outputlength")
_EXAMPLE = "timestamp, prompt_tokens and output_tokens"

Row = tuple[str, str, str, str, tuple[int, ...]]  # place, time, prompt length, output length, blocks


@dataclass(frozen=True)
class Trace:
    """In order of time."""

    times_s: Sequence[float]
    prompt_tokens: Sequence[int]
    output_tokens: Sequence[int]
    blocks: Sequence[tuple[int, ...]] | None
    skipped: int  # rows of requests that failed, which logs often mark by a length of 0
    in_milliseconds: bool  # only because the columns have Mooncake's names

    def __len__(self) -> int:
        return len(self.times_s)

    @property
    def span_s(self) -> float:
        return self.times_s[-1] - self.times_s[0]


@files.once_per_version
def read_trace(path: str) -> Trace:
    names, separator, rows = _table(files.read_data(path, MAX_MB), path)
    if not rows:
        raise InputError(f"{path} holds no requests.")
    columns: list[list[float]] = []
    for position, name in enumerate(names, 1):
        column = [str(row[position]) for row in rows]
        try:
            if "" in column:
                raise cells.BadCell(column.index(""), "is empty")
            dot = separator != ";"
            columns.append(_times(column, names, dot) if position == 1 else _lengths(column, dot))
        except cells.BadCell as bad:
            shown = f' "{column[bad.index][:60]}"' if column[bad.index] else ""
            raise InputError(f"{path}, {rows[bad.index][0]}: {name}{shown} {bad.problem}.") from None
    times, prompts, outputs = columns
    order = sorted((i for i in range(len(rows)) if prompts[i] and outputs[i]), key=times.__getitem__)
    if not order:
        raise InputError(f"{path}: every row has a length of 0, so there is nothing to send.")
    return Trace(
        times_s=array("d", (times[i] for i in order)),
        prompt_tokens=array("i", (int(prompts[i]) for i in order)),
        output_tokens=array("i", (int(outputs[i]) for i in order)),
        blocks=[rows[i][4] for i in order] if any(row[4] for row in rows) else None,
        skipped=len(rows) - len(order),
        in_milliseconds=tuple(map(plain_name, names)) == _MOONCAKE and cells.is_number(rows[0][1]) and min(times) < 1e9,
    )


def _table(data: bytes, path: str) -> tuple[list[str], str, list[Row]]:
    """The three columns' names as written, the separator, and the rows."""
    if files.is_json(data):
        names: list[str] = []
        return names, "", list(_json_rows(data, path, names))
    lines = files.lines_of(data, path)
    top = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    line, separator, header = _header(top, path)
    names = _columns(header, f"{path}, line {line}")
    rows = _csv_rows(itertools.chain(top[line:], lines), path, line, separator, header, names)
    return names, separator, list(rows)


def _found(header: Sequence[str]) -> dict[str, str]:
    written = {plain_name(name): name for name in reversed(header)}
    return {
        what: written[hit] for what, names in _NAMES.items() if (hit := next((n for n in names if n in written), ""))
    }


def _columns(header: Sequence[str], where: str) -> list[str]:
    found = _found(header)
    if missing := [what for what in _NAMES if what not in found]:
        has = ", ".join(name[:30] for name in header[:12])
        raise InputError(f"{where} has no column with {' or '.join(missing)}, only: {has}. Name them {_EXAMPLE}.")
    for name in found.values():
        if [plain_name(other) for other in header].count(plain_name(name)) > 1:
            raise InputError(f'{where} has two columns named "{name}". Rename or remove one.')
    return list(found.values())


def _header(top: list[str], path: str) -> tuple[int, str, list[str]]:
    """The line and separator that name the most of the three columns: a title may stand above it."""
    choices = [
        (number, separator, [name.strip() for name in names])
        for number, line in enumerate(top, 1)
        for separator in ",\t;| "
        for names in csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
    ]
    best = max(choices, key=lambda choice: (len(_found(choice[2])), choice[1] != " "), default=None)
    if not best or not _found(best[2]):
        raise InputError(f"{path} has no header that names a time and two lengths. Add one, such as: {_EXAMPLE}.")
    return best


def _csv_rows(
    lines: Iterator[str], path: str, line: int, separator: str, header: list[str], names: list[str]
) -> Iterator[Row]:
    at = [header.index(name) for name in names]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    left_out = [(header.index(name), value) for name, value in _NOT_REPLAYED if name in header]
    width, needed = len(header), max(at) + 1
    try:
        for row in reader:
            place = f"line {line + reader.line_num}"
            is_cell = len(row) >= needed and re.match(r"#\S", row[0])  # such as #DIV/0!: no comment
            if (files.is_remark("".join(row)) and not is_cell) or row[0].strip().lower() in _TOTALS:
                continue
            if len(row) > width and "".join(row[width:]).strip():
                raise InputError(
                    f"{path}, {place} has {len(row)} cells, but the header has {width}. "
                    f'Put quotes around a value that holds "{separator}".'
                )
            row += [""] * (needed - len(row))
            time, prompt, output = row[at[0]].strip(), row[at[1]].strip(), row[at[2]].strip()
            if any(row[column : column + 1] == [value] for column, value in left_out):
                prompt = output = "0"
            if prompt != header[at[1]]:  # files that were joined repeat their header
                yield place, time, prompt, output, ()
    except csv.Error as error:
        raise InputError(f"{path}, line {line + reader.line_num}: {error}. Is a quote left open?") from None


def _json_rows(data: bytes, path: str, names: list[str]) -> Iterator[Row]:
    """Fills `names` from the first row."""
    keys: list[str] = []
    for place, row in files.json_rows(data, path):
        if not isinstance(row, dict):
            raise InputError(f"{path}, {place} must be an object with {_EXAMPLE}.")
        if isinstance(row.get("usage"), dict):
            row = row["usage"] | row
        if not keys or any(key not in row for key in keys):
            keys = _columns(list(row), f"{path}, {place}")
            if names and _UNIT_OF[plain_name(keys[0])] != _UNIT_OF[plain_name(names[0])]:
                raise InputError(f'{path}, {place} has "{keys[0]}" where the first row has "{names[0]}".')
            names[:] = names or keys
        time, prompt, output = ("" if row[key] is None else str(row[key]).strip() for key in keys)
        yield place, time, prompt, output, _blocks(row, f"{path}, {place}")


def _blocks(row: dict[str, Any], where: str) -> tuple[int, ...]:
    ids = row.get("hash_ids") or next((value for key, value in row.items() if plain_name(key) == "hashids"), None) or []
    if not isinstance(ids, list) or not all(isinstance(block, int | float | str) for block in ids):
        raise InputError(f"{where}: hash_ids must be a list of ids, one for each {BLOCK_TOKENS} tokens of the prompt.")
    return tuple(int(block) if isinstance(block, float) else block for block in ids)


def _lengths(column: list[str], dot_is_decimal: bool) -> list[float]:
    lengths = cells.numbers(column, whole=True, dot_is_decimal=dot_is_decimal)
    for index, length in enumerate(lengths):
        if not 0 <= length <= MAX_TOKENS:
            raise cells.BadCell(index, "is negative" if length < 0 else f"is above the limit of {MAX_TOKENS:,} tokens")
    return lengths


def _times(column: list[str], names: list[str], dot_is_decimal: bool) -> list[float]:
    if re.fullmatch(r"[\d.]+ ?[a-zµ]+", column[0]):
        return cells.durations(column)
    if not cells.is_number(column[0]):
        return cells.moments(column)
    times = cells.numbers(column, whole=False, dot_is_decimal=dot_is_decimal)
    unit = _UNIT_OF[plain_name(names[0])] or _unnamed_unit(times, [plain_name(name) for name in names])
    return [time * unit for time in times]


def _unnamed_unit(times: list[float], names: list[str]) -> float:
    first, last = min(times), max(times)
    for unit in (1.0, 1e-3, 1e-6, 1e-9):
        if 1e9 <= first * unit < 4e9:  # Unix time, from 2001 to 2096
            return unit
    if tuple(names) == _MOONCAKE:
        return 1e-3
    if first > 40_000 and last < min(first + 30, 60_000) and not all(time.is_integer() for time in times):
        raise cells.BadCell(0, "looks like a spreadsheet's count of days. Format it as a date, or name it time_s")
    return 1.0
