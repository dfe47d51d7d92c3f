"""Numbers, with a decimal point or a decimal comma, and with or without separators for thousands."""

import math
import re
from functools import lru_cache, partial

import numpy as np

from perwatt.inputs.columns import BadCell, Column, Values

_GROUP_MARK = {".": ",", ",": "."}
_GROUPED = {
    decimal: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}}(?:[{decimal}]\d*)?")
    for decimal, group in _GROUP_MARK.items()
}


def _parse(decimal_mark: str, cell: str, problem: str = "is not a number") -> float:
    group_mark = _GROUP_MARK[decimal_mark]
    text = "".join(cell.split()).replace("'", "").replace("’", "")
    if group_mark in text and not _GROUPED[decimal_mark].fullmatch(text):
        raise ValueError(problem)
    try:
        value = float(text.replace(group_mark, "").replace(decimal_mark, "."))
    except ValueError:
        raise ValueError(problem) from None
    if not math.isfinite(value) or "_" in text:  # float() reads 1_000, which in a table is no number.
        raise ValueError(problem)
    return value


def number(cell: str, thousands: str = "") -> float | None:
    """One cell by itself, or None. `1,980` has decimals, unless its mark is among those in `thousands`."""
    last_mark = "," if cell.rfind(",") > cell.rfind(".") else "."
    likely = _GROUP_MARK[last_mark] if last_mark in thousands else last_mark
    for decimal_mark in (likely, _GROUP_MARK[likely]):
        try:
            return _parse(decimal_mark, cell)
        except ValueError:
            continue
    return None


def is_number(cell: str) -> bool:
    return number(cell) is not None


class NumberColumn(Column):
    """`point_is_decimal` says how to read `1.500` where no other cell decides it."""

    def __init__(self, *, point_is_decimal: bool) -> None:
        super().__init__([partial(_parse, "."), partial(_parse, ",")])
        self._point_is_decimal = point_is_decimal

    def values(self) -> Values:
        with_point, *others = self.readings()
        if others and not (self._point_is_decimal and "." in self.ambiguous_cell):
            raise self.refusal("may have decimals or thousands. Write the column without separators for thousands")
        return with_point


class CountColumn(Column):
    """Whole numbers. A long log repeats the same few thousand, so each is parsed once."""

    _NOT_WHOLE = "is not a whole number"

    def __init__(self, *, point_is_decimal: bool) -> None:
        super().__init__([lru_cache(1 << 16)(partial(_parse, mark, problem=self._NOT_WHOLE)) for mark in ".,"])
        self._point_is_decimal = point_is_decimal

    def values(self) -> Values:
        counts, *others = self.readings()
        if others and "." in self.ambiguous_cell and not self._point_is_decimal:
            # 374.000 in every row is a count with decimals, but 1.000 among plain counts is a thousand.
            is_padded = np.array_equal(others[0], 1000 * counts) and not (counts % 1).any()
            counts = counts if is_padded else others[0]
        if len(fractions := np.flatnonzero(counts % 1)):
            raise BadCell(int(fractions[0]), self._NOT_WHOLE, str(counts[fractions[0]]))
        return counts
