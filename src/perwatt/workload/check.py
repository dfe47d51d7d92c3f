"""What can be known to be wrong with a load before anything is sent."""

import itertools
import re

from perwatt.records.errors import InputError
from perwatt.records.load import DEFAULT_PROMPT_TOKENS, MAX_REQUESTS, Distribution, Load, RequestClass
from perwatt.records.units import format_seconds
from perwatt.workload.arrivals import rows_of
from perwatt.workload.lengths import conversations
from perwatt.workload.prompts import read_prompts
from perwatt.workload.source import count_of, streams_of
from perwatt.workload.trace import read_trace
from perwatt.workload.trace_notes import notes_on_rows, notes_on_times

SAMPLED_REQUESTS = 2000  # of drawn lengths, to see whether they fit the model
SAMPLED_ROWS = 100_000  # of a trace: about a second's work
MOST_BUCKETS = 200
LONG_REPLAY_S = 3600.0
_OWN_FIELDS = ("messages", "prompt", "stream")
_OWN_HEADERS = ("content-length", "transfer-encoding")


def check_load(load: Load, *, in_levels: bool = False) -> list[str]:
    """Read every file, and raise InputError for whatever would stop the run. Returns notes to show before it."""
    notes = []
    for name, kind in load.classes.items():
        where = f"workload.{name}"
        _check_lengths(kind, where)
        _check_extras(kind, where)
        if kind.prompts:
            read_prompts(kind.prompts)
        if kind.trace:
            notes += _trace_notes(load, name, kind.trace, in_levels)
        elif kind.stretch:
            raise InputError(f"{where}: a `stretch` is a part of a trace. Give `trace` too.")
        elif isinstance(kind.rate, int | float) and not count_of(load, name):
            expected = kind.rate * ((load.duration_s or 0) + load.warmup_s)
            if expected > MAX_REQUESTS:
                raise InputError(f"{where} would send {expected:,.0f} requests, above the limit of {MAX_REQUESTS:,}.")
    if not load.duration_s and not any(count_of(load, name) for name in load.classes):
        raise InputError("The load has no end. Give a duration, a number of requests or a trace.")
    return notes


def too_long(load: Load, context_tokens: int | None) -> list[str]:
    """A note for each class with requests that the model can't hold. Raises InputError if none of a class fits."""
    notes = []
    for name, kind in load.classes.items() if context_tokens else ():
        count = count_of(load, name) or (len(read_trace(kind.trace)) if kind.trace else None)
        requests = itertools.chain.from_iterable(conversations(name, kind, load.seed))
        looked_at = min(count or SAMPLED_REQUESTS, SAMPLED_ROWS if kind.trace else SAMPLED_REQUESTS)
        sizes = [request.prompt_tokens + request.output_tokens for request in itertools.islice(requests, looked_at)]
        over = sum(size > (context_tokens or 0) for size in sizes)
        if not over:
            continue
        many = f"{over:,} of {count:,}" if count == looked_at else f"about {over / looked_at:.1%} of the"
        problem = (
            f'{many} requests of class "{name}" are too long for the model\'s context of {context_tokens:,} tokens: '
            f"the longest has {'about ' if kind.prompts else ''}{max(sizes):,}, prompt and output together."
        )
        way_out = "Shorten them, or raise the limit (vLLM: --max-model-len; llama.cpp: -c, which its slots share)."
        if over == looked_at and not kind.prompts:  # a file's lengths are only estimates
            raise InputError(f"{problem} {way_out}")
        notes.append(f"{problem} They are sent all the same, and will fail or be cut short. {way_out}")
    return notes


def _trace_notes(load: Load, name: str, path: str, in_levels: bool) -> list[str]:
    kind, trace, notes = load.classes[name], read_trace(path), []
    if kind.turns > 1:
        raise InputError(f"workload.{name}: a trace's rows are whole requests. Remove either `turns` or `trace`.")
    if not rows_of(kind):
        raise InputError(f"workload.{name}.stretch holds no request: {path} spans {format_seconds(trace.span_s)}.")
    notes += notes_on_rows(trace, path) + ([] if streams_of(kind) else notes_on_times(trace, path))
    count, asked = count_of(load, name) or len(trace), kind.requests or load.requests or 0
    if asked > count:
        notes.append(f"{path} has only {count:,} rows, fewer than the {asked:,} requests asked for.")
    if not (streams_of(kind) or load.duration_s or kind.stretch or in_levels):
        span_s = (trace.times_s[count - 1] - trace.times_s[0]) / kind.speedup
        if span_s > LONG_REPLAY_S:
            notes.append(
                f"{path} takes {format_seconds(span_s)} to replay. Shorten it with --requests, --duration or a "
                "speed-up. If its times are in milliseconds, name the column timestamp_ms."
            )
    return notes


def _check_lengths(kind: RequestClass, where: str) -> None:
    for key, length in (("prompt_tokens", kind.prompt_tokens), ("output_tokens", kind.output_tokens)):
        if isinstance(length, Distribution) and length.distribution == "histogram":
            if not any(length.buckets.values()) or len(length.buckets) > MOST_BUCKETS:
                raise InputError(
                    f"{where}.{key}: a histogram needs 1 to {MOST_BUCKETS} buckets, like {{100: 9, 500: 1}}."
                )
        elif isinstance(length, Distribution):
            needed = ("min", "max") if length.distribution == "uniform" else ("mean", "stddev")
            if any(getattr(length, part) is None for part in needed):
                raise InputError(f"{where}.{key}: a {length.distribution} distribution needs {' and '.join(needed)}.")
            if length.min and length.max and length.min > length.max:
                raise InputError(f"{where}.{key}: min is {length.min}, above max, which is {length.max}.")
    if kind.prompts and (kind.prompt_tokens or kind.shared_prefix):
        raise InputError(f"{where}: `prompts` are sent as they are. Remove `prompt_tokens` and `shared_prefix`.")
    whole = kind.prompt_tokens or (None if kind.trace else DEFAULT_PROMPT_TOKENS)
    if kind.shared_prefix and isinstance(whole, int) and kind.shared_prefix > whole:
        raise InputError(
            f"{where}: shared_prefix ({kind.shared_prefix}) is a part of prompt_tokens ({whole}). Raise that."
        )


def _check_extras(kind: RequestClass, where: str) -> None:
    for field in _OWN_FIELDS:
        if field in kind.fields:
            raise InputError(f'{where}.fields can\'t set "{field}": perwatt sets it itself. Remove it.')
    for header, value in (kind.headers | {"tenant": kind.tenant or ""}).items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", header, re.ASCII) or header.lower() in _OWN_HEADERS:
            raise InputError(f"{where}.headers can't have {header!r} as a name.")
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
            raise InputError(f"{where}: the value of {header} holds a line break or a control character. Remove it.")
