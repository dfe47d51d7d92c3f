"""Chosen series of a Prometheus scrape. One is 90 kB of histograms, and parsing it whole takes tens of milliseconds."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby

from prometheus_client.parser import text_string_to_metric_families

SHARED_LETTERS = len("vllm:")


def pattern_of(names: Iterable[str]) -> re.Pattern[str]:
    """Grouped by their first letters, so that each line is tried against few of them."""
    groups = groupby(sorted(names), lambda name: name[:SHARED_LETTERS])
    choices = (f"{start}(?:{'|'.join(name[SHARED_LETTERS:] for name in group)})" for start, group in groups)
    return re.compile(rf"\n({'|'.join(choices)})(\{{.*\}}|)[ \t]+(\S+)")


def series_in(text: str, pattern: re.Pattern[str]) -> Iterator[tuple[str, dict[str, str], float]]:
    """The name, labels and value of each. A line that was cut, or holds no finite number, is left out."""
    for name, label_text, number in pattern.findall(f"\n{text}"):
        try:
            labels, value = _labels(label_text), float(number)
        except (ValueError, IndexError):
            continue
        if math.isfinite(value):
            yield name, labels, value


@lru_cache(maxsize=4096)
def _labels(text: str) -> dict[str, str]:
    """Cached, since every scrape repeats them."""
    (family,) = text_string_to_metric_families(f"series{text} 0")
    return family.samples[0].labels
