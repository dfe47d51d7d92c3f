"""The result of `vllm bench serve`, as its JSON file or its printed summary."""

import re
from collections.abc import Mapping
from typing import Any

from perwatt.doctor.parsers.gathered import Gathered, Reader
from perwatt.doctor.parsers.readings import number
from perwatt.records.diagnosis import Benchmark

# Field: its key in the JSON, its label in the summary, and the factor to our unit.
_FIGURES = {
    "requests_ok": ("completed", "Successful requests", 1),
    "requests_failed": ("failed", "Failed requests", 1),
    "duration_s": ("duration", "Benchmark duration (s)", 1),
    "prompt_tokens": ("total_input_tokens", "Total input tokens", 1),
    "output_tokens": ("total_output_tokens", "Total generated tokens", 1),
    "output_tokens_per_s": ("output_throughput", "Output token throughput (tok/s)", 1),
    "rate_per_s": ("request_rate", "Request rate configured (RPS)", 1),
    "concurrency": ("max_concurrency", "Maximum request concurrency", 1),
    "ttft_p50_s": ("median_ttft_ms", "Median TTFT (ms)", 1e-3),
    "ttft_p99_s": ("p99_ttft_ms", "P99 TTFT (ms)", 1e-3),
    "tpot_mean_s": ("mean_tpot_ms", "Mean TPOT (ms)", 1e-3),
    "e2e_mean_s": ("mean_e2el_ms", "Mean E2EL (ms)", 1e-3),
}
_KEY_OF_LABEL = {label: key for key, label, _ in _FIGURES.values()}


def benchmark_in(result: Mapping[str, Any]) -> Benchmark | None:
    figures = {
        field: value * factor
        for field, (key, _, factor) in _FIGURES.items()
        if (value := number(str(result.get(key)))) is not None and value < 1e15
    }
    if "output_tokens_per_s" not in figures and figures.get("requests_ok") != 0:
        return None
    if "requests_ok" in figures and isinstance(sent := result.get("num_prompts"), int) and sent < 1e15:
        figures.setdefault("requests_failed", max(0, sent - figures["requests_ok"]))
    return Benchmark(model=model if isinstance(model := result.get("model_id"), str) else None, **figures)


class BenchSummary(Reader):
    kind = "vllm bench serve"

    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self._figures: dict[str, float] = {}

    def take(self, line: str) -> bool:
        label, _, value = line.partition(":")
        if (key := _KEY_OF_LABEL.get(label)) is None or not (figure := re.match(r"\s*(\d+(?:\.\d+)?)(?!\S)", value)):
            return False
        if key in self._figures:
            self.close()
        self._figures[key] = float(figure[1])
        return True

    def close(self) -> None:
        if result := benchmark_in(self._figures):
            self.gathered.benchmarks.append(result)
        self._figures.clear()
