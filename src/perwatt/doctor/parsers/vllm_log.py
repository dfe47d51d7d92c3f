"""vLLM's log, old and new: its version and flags, its statistics lines, and its preemption warnings."""

import re
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from perwatt.doctor.evidence import Launch
from perwatt.doctor.parsers.gathered import Gathered, Reader
from perwatt.doctor.parsers.readings import moment
from perwatt.records.engine import EngineSample

INTERVAL_S = 10.0  # between statistics lines. None is printed while the engine is idle, so a longer gap is not one.
_FIGURE = re.compile(r"([A-Z][A-Za-z ]{5,30}): (\d{1,12}(?:\.\d+)?)")
_TIME = re.compile(r"\b(\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?!\d)")
_RANK = re.compile(r"Engine 0*(\d+):")
_VERSION = re.compile(r"(?:LLM engine \(v|API server version |█  version )(\d+\.\d+[\w.+]*)")
_PACE = re.compile(r"perwatt pace: (on|off)")
_ARGUMENT = re.compile(r"[{(,] ?'?([a-z_]+)(?:': |=)(True|False|[\d.]+|'[^']*')(?=[,})])")
# `args: Namespace(...)` lists every default too, which nobody typed.
_FROM_NAMESPACE = (
    "model",
    "model-tag",
    "max-num-seqs",
    "tensor-parallel-size",
    "scheduling-policy",
    "disable-log-stats",
    "cpu-offload-gb",
)


class VllmLog(Reader):
    kind = "vLLM log"

    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self._ranks: defaultdict[str, list[EngineSample]] = defaultdict(list)
        self._warned = self._swapped = 0.0

    def take(self, line: str) -> bool:
        if "Running: " in line and " reqs" in line:
            return self._take_statistics(line)
        if "is preempted by" in line:
            total = re.search(r"total_num_cumulative_preemption=(\d{1,12})", line)
            self._warned = float(total[1]) if total else self._warned + 1
            return True
        if launch := _launch_in(line):
            self.gathered.launches.append(launch)
        return launch is not None

    def _take_statistics(self, line: str) -> bool:
        figures = {name: float(value) for name, value in _FIGURE.findall(line)}
        waiting = figures.get("Waiting", figures.get("Pending"))
        if "Running" not in figures or waiting is None:
            return False
        samples = self._ranks[rank[1] if (rank := _RANK.search(line)) else "0"]
        last = samples[-1] if samples else EngineSample(t_s=0)
        # The log has no year. A leap year has every date.
        t_s = (moment(f"2000-{time[1]} {time[2]}") if (time := _TIME.search(line)) else None) or 0.0
        elapsed_s = t_s - last.t_s if 0 < t_s - last.t_s < 1.5 * INTERVAL_S else INTERVAL_S
        kv = figures.get("GPU KV cache usage", figures.get("CPU KV cache usage"))
        swapped, self._swapped = self._swapped, figures.get("Swapped", 0)
        preempted = (last.preemptions or 0) + figures.get("Preemptions", 0) + max(0, self._swapped - swapped)
        sample = EngineSample(
            t_s=t_s,
            running=figures["Running"],
            waiting=waiting + self._swapped,
            kv_usage=None if kv is None else kv / 100,
            prompt_tokens=(last.prompt_tokens or 0) + figures.get("Avg prompt throughput", 0) * elapsed_s,
            output_tokens=(last.output_tokens or 0) + figures.get("Avg generation throughput", 0) * elapsed_s,
            preemptions=max(preempted, self._warned),
        )
        samples.append(sample)
        self.gathered.signs_of_life += sample.output_tokens != (last.output_tokens or 0)
        return True

    def close(self) -> None:
        if self._warned and not self._ranks:
            self._ranks["0"].append(EngineSample(t_s=0, preemptions=self._warned))
        for rank, samples in self._ranks.items():
            samples[-1] = replace(samples[-1], preemptions=max(samples[-1].preemptions or 0, self._warned))
            self.gathered.add_log(rank, sorted(samples, key=lambda sample: sample.t_s))
            self.gathered.launches.append(Launch(engine="vllm", started=True))


def flags_in(line: str) -> dict[str, Any]:
    """From the arguments that an engine prints as it starts."""
    switches = {"True": True, "False": False}
    return {name.replace("_", "-"): switches.get(text, text.strip("'")) for name, text in _ARGUMENT.findall(line)}


def _launch_in(line: str) -> Launch | None:
    if pace := _PACE.search(line):
        return Launch(engine="vllm", paced=pace[1] == "on" and "ms a token" in line, started=True)
    if "error: unrecognized arguments: " in line:
        refused = re.findall(r"(?<= )--([\w-]+)", line)
        return Launch(engine="vllm", flags=dict.fromkeys(refused, True), refused=refused)
    if "non-default args: " in line or "args: Namespace(" in line:
        flags = flags_in(line)
        if "Namespace(" in line:
            flags = {
                name: flags[name]
                for name in _FROM_NAMESPACE
                if flags.get(name, "fcfs") not in ("fcfs", "1", "0", "0.0")
            }
        return Launch(engine="vllm", flags=flags, model=flags.get("model-tag") or flags.get("model"), started=True)
    if ("version" in line or "LLM engine" in line) and (version := _VERSION.search(line)):
        return Launch(engine="vllm", version=version[1], started=True)
    return None
