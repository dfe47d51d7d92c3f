"""Checks of a load that run before anything is sent."""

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
from perwatt.workload.trace_notes import trace_notes

SAMPLED_REQUESTS = 2000  # of drawn lengths, to see whether they fit the model
SAMPLED_ROWS = 100_000  # of a trace: about a second's work
MAX_BUCKETS = 200
LONG_REPLAY_S = 3600.0
_OWN_FIELDS = ("messages", "prompt", "stream")
_OWN_HEADERS = ("content-length", "transfer-encoding")


def check_load(load: Load, *, in_levels: bool = False) -> list[str]:
    """Read every file, and raise InputError for whatever would stop the run. Returns notes to show before it."""
    notes = []
    for name, request_class in load.classes.items():
        where = f"workload.{name}"
        _check_lengths(request_class, where)
        _check_extras(request_class, where)
        if request_class.prompts:
            read_prompts(request_class.prompts)
        if request_class.trace:
            notes += _check_trace(load, name, request_class.trace, in_levels)
        elif request_class.stretch:
            raise InputError(f"{where}: a `stretch` is a part of a trace. Give `trace` too.")
        elif isinstance(request_class.rate, int | float) and not count_of(load, name):
            expected = request_class.rate * ((load.duration_s or 0) + load.warmup_s)
            if expected > MAX_REQUESTS:
                raise InputError(f"{where} would send {expected:,.0f} requests, above the limit of {MAX_REQUESTS:,}.")
    if not load.duration_s and not any(count_of(load, name) for name in load.classes):
        raise InputError("The load has no end. Give a duration, a number of requests or a trace.")
    return notes


def too_long(load: Load, context_tokens: int | None) -> list[str]:
    """A note for each class with requests that the model can't hold. Raises InputError if none of a class fits."""
    notes = []
    for name, request_class in load.classes.items() if context_tokens else ():
        count = count_of(load, name) or (len(read_trace(request_class.trace)) if request_class.trace else None)
        requests = itertools.chain.from_iterable(conversations(name, request_class, load.seed))
        sampled = min(count or SAMPLED_REQUESTS, SAMPLED_ROWS if request_class.trace else SAMPLED_REQUESTS)
        sizes = [request.prompt_tokens + request.output_tokens for request in itertools.islice(requests, sampled)]
        over = sum(size > (context_tokens or 0) for size in sizes)
        if not over:
            continue
        many = f"{over:,} of {count:,}" if count == sampled else f"about {over / sampled:.1%} of the"
        problem = (
            f'{many} requests of class "{name}" are too long for the model\'s context of {context_tokens:,} tokens: '
            f"the longest has {'about ' if request_class.prompts else ''}{max(sizes):,}, prompt and output together."
        )
        way_out = "Shorten them, or raise the limit (vLLM: --max-model-len; llama.cpp: -c, which its slots share)."
        if over == sampled and not request_class.prompts:  # a file's lengths are only estimates
            raise InputError(f"{problem} {way_out}")
        notes.append(f"{problem} They are sent all the same, and will fail or be cut short. {way_out}")
    return notes


def _check_trace(load: Load, name: str, path: str, in_levels: bool) -> list[str]:
    request_class, trace, notes = load.classes[name], read_trace(path), []
    if request_class.turns > 1:
        raise InputError(f"workload.{name}: a trace's rows are whole requests. Remove either `turns` or `trace`.")
    if not rows_of(request_class):
        raise InputError(f"workload.{name}.stretch holds no request: {path} spans {format_seconds(trace.span_s)}.")
    notes += [note.text for note in trace_notes(request_class)]
    count, asked = count_of(load, name) or len(trace), request_class.requests or load.requests or 0
    if asked > count:
        notes.append(f"{path} has only {count:,} rows, fewer than the {asked:,} requests asked for.")
    if not (streams_of(request_class) or load.duration_s or request_class.stretch or in_levels):
        span_s = (trace.times_s[count - 1] - trace.times_s[0]) / request_class.speedup
        if span_s > LONG_REPLAY_S:
            notes.append(
                f"{path} takes {format_seconds(span_s)} to replay. Shorten it with --requests, --duration or a "
                "speed-up. If its times are in milliseconds, name the column timestamp_ms."
            )
    return notes


def _check_lengths(request_class: RequestClass, where: str) -> None:
    for key, length in (("prompt_tokens", request_class.prompt_tokens), ("output_tokens", request_class.output_tokens)):
        if isinstance(length, Distribution) and length.distribution == "histogram":
            if not any(length.buckets.values()) or len(length.buckets) > MAX_BUCKETS:
                raise InputError(
                    f"{where}.{key}: a histogram needs 1 to {MAX_BUCKETS} buckets, like {{100: 9, 500: 1}}."
                )
        elif isinstance(length, Distribution):
            needed = ("min", "max") if length.distribution == "uniform" else ("mean", "stddev")
            if any(getattr(length, part) is None for part in needed):
                raise InputError(f"{where}.{key}: a {length.distribution} distribution needs {' and '.join(needed)}.")
            if length.min and length.max and length.min > length.max:
                raise InputError(f"{where}.{key}: min is {length.min}, above max, which is {length.max}.")
    if request_class.prompts and (request_class.prompt_tokens or request_class.shared_prefix):
        raise InputError(f"{where}: `prompts` are sent as they are. Remove `prompt_tokens` and `shared_prefix`.")
    whole = request_class.prompt_tokens or (None if request_class.trace else DEFAULT_PROMPT_TOKENS)
    if request_class.shared_prefix and isinstance(whole, int) and request_class.shared_prefix > whole:
        raise InputError(
            f"{where}: shared_prefix ({request_class.shared_prefix}) is a part of prompt_tokens ({whole}). Raise that."
        )


def _check_extras(request_class: RequestClass, where: str) -> None:
    for field in _OWN_FIELDS:
        if field in request_class.fields:
            raise InputError(f'{where}.fields can\'t set "{field}": perwatt sets it itself. Remove it.')
    for header, value in (request_class.headers | {"tenant": request_class.tenant or ""}).items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", header, re.ASCII) or header.lower() in _OWN_HEADERS:
            raise InputError(f"{where}.headers can't have {header!r} as a name.")
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
            raise InputError(f"{where}: the value of {header} holds a line break or a control character. Remove it.")
