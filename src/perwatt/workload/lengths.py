"""An endless, seeded sequence of a class's conversations. Most have a single request."""

import itertools
import math
from collections.abc import Iterator
from random import Random
from statistics import fmean

from perwatt.records.load import DEFAULT_OUTPUT_TOKENS, DEFAULT_PROMPT_TOKENS, MAX_TOKENS, Distribution, RequestClass
from perwatt.workload.arrivals import rows_of
from perwatt.workload.prompts import estimate_tokens, read_prompts
from perwatt.workload.request import Blocks, Request
from perwatt.workload.trace import read_trace


def draw(length: int | Distribution, rng: Random) -> int:
    if isinstance(length, int):
        return length
    if length.distribution == "histogram":
        return _from_histogram(length, rng)
    low, high = length.min or 1, length.max or MAX_TOKENS
    if length.distribution == "uniform":
        return rng.randint(low, high)
    mean, stddev = length.mean or 1, length.stddev or 0
    if length.distribution == "normal":
        value = rng.gauss(mean, stddev)
    else:  # the mean and deviation are those of the lengths, not of their logarithms
        variance = math.log1p((stddev / mean) ** 2)
        value = rng.lognormvariate(math.log(mean) - variance / 2, math.sqrt(variance))
    return round(min(max(value, low), high))


def _from_histogram(length: Distribution, rng: Random) -> int:
    """If the mean is known, lengths are shifted within their buckets to match it."""
    highs = sorted(length.buckets)
    lows, weights = [1, *(high + 1 for high in highs[:-1])], [length.buckets[high] for high in highs]
    least, most = (fmean(ends, weights) for ends in (lows, highs))
    lean = min(max((length.mean - least) / (most - least), 0), 1) if length.mean and most > least else 0.5
    (place,) = rng.choices(range(len(highs)), weights)
    reach = min(lean, 1 - lean)
    return round(lows[place] + (highs[place] - lows[place]) * rng.uniform(lean - reach, lean + reach))


def conversations(
    name: str, request_class: RequestClass, seed: int, *, warmup: bool = False, wraps: bool = False
) -> Iterator[list[Request]]:
    """Warm-up shares no text with the window but a `shared_prefix`. With `wraps`, it has the window's lengths."""
    rng = Random(f"{seed}/{name}/{warmup and not wraps}/lengths")
    for number, first in enumerate(_first_turns(name, request_class, rng, warmup)):
        yield (
            [first]
            if request_class.turns == 1
            else _with_later_turns(first, f"{name}/{warmup}/{number}", request_class, rng)
        )


def _first_turns(name: str, request_class: RequestClass, rng: Random, warmup: bool) -> Iterator[Request]:
    trace = read_trace(request_class.trace) if request_class.trace else None
    prompts = read_prompts(request_class.prompts) if request_class.prompts else None
    rows = (
        (rows_of(request_class) or range(len(trace))) if trace else range(1)
    )  # An empty stretch still has a trace's lengths.
    for number in itertools.count():
        lap, row = divmod(number, len(prompts or rows))
        lap = -1 - lap if warmup else lap
        prompt = prompts[row] if prompts else None
        blocks: Blocks = ()
        if trace:
            row = rows[number % len(rows)]
            default_prompt, default_output = int(trace.prompt_tokens[row]), int(trace.output_tokens[row])
        else:
            default_prompt, default_output = (
                DEFAULT_PROMPT_TOKENS,
                (prompt and prompt.output_tokens) or DEFAULT_OUTPUT_TOKENS,
            )
        tokens = prompt.tokens if prompt else draw(request_class.prompt_tokens or default_prompt, rng)
        if request_class.shared_prefix and not prompt:
            blocks = (
                (
                    f"{name}/prefix/{rng.randrange(request_class.prefix_groups)}",
                    min(request_class.shared_prefix, tokens),
                ),
            )
        elif trace and not prompt:
            blocks = tuple((f"{name}/{lap}/{block}", size) for block, size in trace.blocks(row))
        output = draw(request_class.output_tokens or default_output, rng)
        yield Request(
            class_name=name, prompt_tokens=tokens, output_tokens=output, blocks=blocks, prompt=prompt, lap=lap
        )


def _with_later_turns(first: Request, label: str, request_class: RequestClass, rng: Random) -> list[Request]:
    """Each turn's prompt is the last one's, its reply, and a new message."""
    follow_ups = first.prompt.follow_ups if first.prompt else []
    first.blocks += ((f"{label}/0", first.prompt_tokens - sum(tokens for _, tokens in first.blocks)),)
    turns = [first]
    for turn in range(1, min(request_class.turns, len(follow_ups) + 1) if first.prompt else request_class.turns):
        last = turns[-1]
        if follow_ups:
            new = estimate_tokens(follow_ups[turn - 1])
        else:
            new = max(
                1, draw(request_class.prompt_tokens or DEFAULT_PROMPT_TOKENS, rng) - (request_class.shared_prefix or 0)
            )
        turns.append(
            Request(
                class_name=first.class_name,
                prompt_tokens=last.prompt_tokens + last.output_tokens + new,
                output_tokens=draw(request_class.output_tokens or first.output_tokens, rng),
                blocks=(*last.blocks, last.reply_block, (f"{label}/{turn}", new)),
                prompt=first.prompt,
                lap=first.lap,
                turn=turn,
            )
        )
    return turns
