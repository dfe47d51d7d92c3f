"""Reading a column whose format one cell does not reveal.

`1,234` and `01/02/2024` each have two meanings. So a column is read in every format that it may have, and a format is
dropped at the first cell that does not fit it. If the formats that remain give different values, it is ambiguous.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Format = Callable[[str], float]  # Raises ValueError, whose text completes a sentence that begins with the cell.


class BadCell(Exception):
    def __init__(self, index: int, problem: str, cell: str | None = None) -> None:
        self.index, self.problem = index, problem if cell is None else f'"{cell[:60]}" {problem}'


class Column:
    """Cells are added in batches, because ten million of them would take gigabytes as strings."""

    def __init__(self, formats: Sequence[Format], *, only_differences_matter: bool = False) -> None:
        self._batches: dict[Format, list[Values]] = {parse: [] for parse in formats}
        self._only_differences_matter = only_differences_matter
        self._length = 0
        self._first_ambiguous: tuple[int, str] | None = None

    def add(self, cells: Sequence[str]) -> None:
        """Raises BadCell once no format is left, for the cell at which the last one failed."""
        failures, reference = [], None
        for parse, batches in list(self._batches.items()):
            parsed: list[float] = []
            try:
                parsed.extend(map(parse, cells))
            except ValueError as error:
                index, cell = self._length + len(parsed), cells[len(parsed)].strip()
                failures.append(BadCell(index, str(error), cell) if cell else BadCell(index, "is empty"))
                del self._batches[parse]
                continue
            values = np.array(parsed, float)
            # Formats usually agree, and then they share one array.
            batches.append(reference[-1] if reference and np.array_equal(values, reference[-1]) else values)
            if reference and not self._first_ambiguous:
                self._compare(reference, batches, cells)
            reference = reference or batches
        if not self._batches:
            raise max(failures, key=lambda failure: failure.index)
        self._length += len(cells)

    def _compare(self, one: list[Values], other: list[Values], cells: Sequence[str]) -> None:
        offset = one[0][0] - other[0][0] if self._only_differences_matter else 0.0
        if len(different := np.flatnonzero(abs(one[-1] - other[-1] - offset) > 1e-3)):
            self._first_ambiguous = self._length + int(different[0]), cells[different[0]].strip()

    def readings(self) -> list[Values]:
        """The column's values, or its values in each format if it is ambiguous."""
        batches = list(self._batches.values())
        return [np.concatenate(each) for each in (batches if self._first_ambiguous else batches[:1])]

    @property
    def ambiguous_cell(self) -> str:
        return self._first_ambiguous[1] if self._first_ambiguous else ""

    def refusal(self, problem: str) -> BadCell:
        """The error for an ambiguous column, at the first cell that has two meanings."""
        index, cell = self._first_ambiguous or (0, "")
        return BadCell(index, problem, cell)
