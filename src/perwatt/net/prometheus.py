"""Reading a few series of a Prometheus scrape. Parsing all 90 kB of one would take tens of milliseconds."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby

from prometheus_client.parser import text_string_to_metric_families

SHARED_LETTERS = len("vllm:")


def pattern_of(names: Iterable[str]) -> re.Pattern[str]:
    """A pattern for these series. Names are grouped by prefix, so that each line is compared with few of them."""
    groups = groupby(sorted(names), lambda name: name[:SHARED_LETTERS])
    choices = (f"{start}(?:{'|'.join(name[SHARED_LETTERS:] for name in group)})" for start, group in groups)
    return re.compile(rf"\n({'|'.join(choices)})(\{{.*\}}|)[ \t]+(\S+)")


def with_own_names(text: str) -> str:
    """Ray Serve exports vLLM's series as `ray_vllm_NAME`, and in older versions as `ray_vllm:NAME`."""
    return re.sub(r"(?m)^ray_vllm[_:]", "vllm:", text) if "ray_vllm" in text else text


def series_in(text: str, pattern: re.Pattern[str]) -> Iterator[tuple[str, dict[str, str], float]]:
    """The name, labels and value of each series. Truncated lines and non-finite values are skipped."""
    for name, label_text, number in pattern.findall(f"\n{with_own_names(text)}"):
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
