"""JSON among pasted lines: a benchmark's result, perwatt's own, an answer of Prometheus, or saved evidence."""

import json
from pathlib import Path

from perwatt.doctor.parsers.bench_serve import benchmark_in
from perwatt.doctor.parsers.gathered import Gathered, Reader
from perwatt.doctor.parsers.prometheus_query import is_query_answer, read_query_answer
from perwatt.doctor.parsers.rocm_smi import add_json_gpus
from perwatt.doctor.results import result_evidence
from perwatt.doctor.saved import MARK, load_evidence
from perwatt.records.errors import InputError

MOST_CHARACTERS = 64 << 20


class Documents(Reader):
    def __init__(self, gathered: Gathered, path: Path) -> None:
        super().__init__(gathered)
        self.kind, self._path = "JSON", path
        self._lines: list[str] = []
        self._characters = self._depth = 0

    def take(self, line: str) -> bool:
        if not (self._lines or line == "{" or line.startswith('{"')):
            return False
        if self._lines and line[0] not in '"{}[]-0123456789tfnNI,':
            self._lines.clear()  # it was cut, and something else follows
            return False
        self._depth = (self._depth if self._lines else 0) + line.endswith("{") - line.startswith("}")
        self._characters = (self._characters if self._lines else 0) + len(line)
        if self._characters > MOST_CHARACTERS:
            raise InputError(f"it holds JSON larger than the limit of {MOST_CHARACTERS >> 20} MB.")
        self._lines.append(line)
        if self._depth <= 0 and line.endswith("}"):
            self.close()
        return True

    def close(self) -> None:
        text, self._lines = "".join(self._lines), []
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            self.gathered.broken = f"its JSON is broken: {str(error)[:100]}" if text else self.gathered.broken
            return
        if MARK in document:
            self.kind = "saved evidence"
            self.gathered.whole += load_evidence(document)
        elif "format" in document and document.keys() & {"baseline", "requests", "points"}:
            self.kind = "perwatt result"
            self.gathered.whole.append(result_evidence(document, self._path))
        elif is_query_answer(document):
            self.kind = "Prometheus query"
            read_query_answer(document, self.gathered)
        elif result := benchmark_in(document):
            self.kind = "vllm bench serve"
            self.gathered.benchmarks.append(result)
        else:
            self.kind = "rocm-smi"
            add_json_gpus(self.gpus, document)
