"""Traces: a time and two lengths for each request, in CSV, TSV or JSON."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from perwatt.inputs import files
from perwatt.inputs.columns import Values
from perwatt.records.errors import InputError
from perwatt.workload.trace_prefixes import Blocks, CacheHits, HashIds, Tokens
from perwatt.workload.trace_rows import TraceRows
from perwatt.workload.trace_times import arrival_times, refuse_time_series, without_strays

MAX_MB = 8192
MAX_ROWS = 20_000_000


@dataclass(frozen=True, eq=False)
class Trace:
    """Columns, in order of time."""

    times_s: Values
    prompt_tokens: Tokens
    output_tokens: Tokens
    skipped: int  # rows that are no chat which the engine served; logs often mark a failure by a length of 0
    strays: int  # rows that were left out because they lie far from all others in time
    stray_gap_s: float  # how far, at most
    estimated: int  # rows whose lengths the router estimated, since the server gave no usage
    assumed_unit: str | None  # of the times, where only Mooncake's column names suggested one
    cache_hits: CacheHits | None
    _hash_ids: HashIds
    _file_rows: NDArray[np.int32] | None  # where each request stands in the file, if it has hash ids

    def __len__(self) -> int:
        return len(self.times_s)

    @property
    def span_s(self) -> float:
        return float(self.times_s[-1] - self.times_s[0])

    def blocks(self, row: int) -> Blocks:
        """The id and tokens of each block that the prompt begins with."""
        if self._file_rows is not None:
            return self._hash_ids.blocks(self._file_rows[row], int(self.prompt_tokens[row]))
        return self.cache_hits.blocks(row, int(self.prompt_tokens[row])) if self.cache_hits else []


@files.once_per_version
def read_trace(path: str) -> Trace:
    with files.opened(path, MAX_MB, MAX_ROWS, errors="replace") as (file, is_json):
        rows = TraceRows(file, path, is_json=is_json)
    times_s, assumed_unit = arrival_times(rows)
    refuse_time_series(rows, times_s)
    (prompts, cached), outputs = _prompt_tokens(rows), rows.tokens("output")
    rows.hash_ids.infer_block_size(prompts)

    sent = (prompts > 0) & (outputs > 0)
    skipped = rows.left_out + int(np.count_nonzero(~sent))
    for row in np.searchsorted(rows.places, rows.table.called_total):
        sent[row] &= not (row > 1 and prompts[row] == prompts[:row].sum() and outputs[row] == outputs[:row].sum())
    if not sent.any():
        raise InputError(f"{path}: every row has a length of 0, so there is nothing to send.")
    order = np.argsort(times_s, kind="stable").astype(np.int32)
    order = order[sent[order]]
    times_s = times_s[order]
    kept = without_strays(times_s)
    strays, order = len(order) - len(order[kept]), order[kept]
    return Trace(
        times_s=times_s[kept],
        prompt_tokens=prompts[order],
        output_tokens=outputs[order],
        skipped=skipped,
        strays=strays,
        stray_gap_s=float(max(times_s[kept][0] - times_s[0], times_s[-1] - times_s[kept][-1])),
        estimated=int(np.count_nonzero(np.frombuffer(rows.estimated, np.uint8)[order])),
        assumed_unit=assumed_unit,
        cache_hits=CacheHits(prompts[order], cached[order]) if cached.any() and not rows.hash_ids else None,
        _hash_ids=rows.hash_ids,
        _file_rows=order if rows.hash_ids else None,
    )


def _prompt_tokens(rows: TraceRows) -> tuple[Tokens, Tokens]:
    """The whole length of each prompt, and how much of it was served from the prefix cache."""
    prompts, cached, read = rows.tokens("prompt"), rows.tokens("cached"), rows.tokens("cache_read")
    # Whatever the names suggest, a length that is often below its cached tokens can't include them.
    if 10 * np.count_nonzero((cached > prompts) & (prompts > 0)) > np.count_nonzero(cached):
        prompts += cached
    prompts += read + rows.tokens("cache_written")
    return prompts, np.minimum(cached + read, prompts)
