"""SGLang's log: its flags, a line for each prefill and for every 40 decode steps, and its retractions."""

import re
from collections import defaultdict

from msgspec.structs import replace

from perwatt.doctor.evidence import Launch
from perwatt.doctor.parsers.gathered import Gathered, Reader
from perwatt.doctor.parsers.readings import moment
from perwatt.doctor.parsers.vllm_log import flags_in
from perwatt.records.engine import EngineSample

MAMBA_FULL = 0.9
_BATCH = re.compile(r"\b(Decode|Prefill) batch\b")
_FIGURE = re.compile(r"(#[a-z-]+|token usage|mamba usage|gen throughput \(token/s\)): (\d{1,12}(?:\.\d+)?)")
_RETRACTED = re.compile(r"#retracted_reqs: (\d{1,9})")
_TIME = re.compile(r"\[((?:\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d(?:\.\d+)?)")
_DP, _TP = re.compile(r"\bDP(\d+)"), re.compile(r"(?:\bPP\d+ |\bTP\d+)+")
# `ServerArgs(...)` lists every default too, which nobody typed.
_FLAGS = ("model-path", "max-running-requests", "tp-size", "dp-size", "enable-metrics", "enable-priority-scheduling")


class SglangLog(Reader):
    kind = "SGLang log"

    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self._totals: defaultdict[str, EngineSample] = defaultdict(lambda: EngineSample(t_s=0, preemptions=0))
        self._samples: dict[str, defaultdict[str, list[EngineSample]]] = {
            phase: defaultdict(list) for phase in ("Decode", "Prefill")
        }
        self._speakers: dict[tuple[str, bool], str] = {}

    def take(self, line: str) -> bool:
        if "server_args=" in line:
            flags = {name: value for name, value in flags_in(line).items() if name in _FLAGS and value != "1"}
            self.gathered.launches.append(
                Launch(engine="sglang", flags=flags, model=flags.get("model-path"), started=True)
            )
            return True
        if "#" not in line or not ((batch := _BATCH.search(line)) or (retracted := _RETRACTED.search(line))):
            return False
        rank, gpu = (found[0] if (found := pattern.search(line)) else "" for pattern in (_DP, _TP))
        rank = rank.removeprefix("DP") or "0"
        if self._speakers.setdefault((rank, bool(batch)), gpu) != gpu:
            return True  # Each GPU of a rank may say the same.
        if batch:
            return self._take_batch(rank, batch[1], line)
        assert retracted
        before = self._totals[rank]
        self._totals[rank] = replace(before, preemptions=(before.preemptions or 0) + int(retracted[1]))
        return True

    def _take_batch(self, rank: str, phase: str, line: str) -> bool:
        found = [(name, float(value)) for name, value in _FIGURE.findall(line)]
        figures, before, samples = dict(found), self._totals[rank], self._samples[phase][rank]
        if "#running-req" not in figures:
            return False
        if figures.get("mamba usage", 0) >= MAMBA_FULL and figures.get("#queue-req"):
            self.gathered.signs.setdefault("mamba-cache", f"{figures['#running-req']:.0f}")
        t_s = (moment(time[1]) if (time := _TIME.search(line)) else None) or 0.0
        # The rate is over the time since the last such line, however long that was.
        made = figures.get("gen throughput (token/s)", 0) * max(0, t_s - samples[-1].t_s) if samples else 0
        self._totals[rank] = replace(
            before,
            t_s=t_s,
            running=figures["#running-req"] + figures.get("#new-seq", 0),
            waiting=figures.get("#queue-req"),
            # A model with sliding windows has two pools, and either may fill.
            kv_usage=max((value for name, value in found if name == "token usage"), default=None),
            prompt_tokens=(before.prompt_tokens or 0) + figures.get("#new-token", 0),
            output_tokens=(before.output_tokens or 0) + made if t_s and phase == "Decode" else before.output_tokens,
        )
        samples.append(self._totals[rank])
        self.gathered.signs_of_life += 1
        return True

    def close(self) -> None:
        for rank, last in self._totals.items():
            # A prefill's line shows the queue at its longest, so those count only where nothing decodes.
            samples = self._samples["Decode"][rank] or self._samples["Prefill"][rank] or [last]
            samples[-1] = replace(samples[-1], preemptions=last.preemptions)
            self.gathered.add_log(rank, sorted(samples, key=lambda sample: sample.t_s))
            self.gathered.launches.append(Launch(engine="sglang", started=True))
