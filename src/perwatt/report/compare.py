"""Two results side by side."""

import shlex
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from perwatt.records.bench_result import FORMAT
from perwatt.records.errors import PerwattError
from perwatt.records.finding import Finding
from perwatt.records.metric import LATENCIES, Metric
from perwatt.records.settings import format_settings
from perwatt.records.summary import ClassSummary, Summary
from perwatt.results.read import Saved
from perwatt.wording.phrases import change_share


class Side(Struct, frozen=True, kw_only=True):
    folder: str
    simulated: bool
    profile_grade: str | None
    goal: str
    target: str | None
    settings: dict[str, Any]
    summary: Summary

    @property
    def description(self) -> str:
        grade = f", profile grade: {self.profile_grade}" if self.profile_grade else ""
        about = [self.target, format_settings(self.settings), f"goal {self.goal}"]
        return f"{self.folder}{f' (simulated{grade})' if self.simulated else ''}: {'; '.join(filter(None, about))}"


class Comparison(Struct, frozen=True, kw_only=True):
    """Each change is B's figure as a share of A's, less one."""

    format: int = FORMAT
    simulated: bool
    a: Side
    b: Side
    change: dict[str, float | None]
    class_changes: dict[str, dict[str, float | None]]
    findings: list[Finding]  # those that make a side's figures worthless
    notes: list[str]


def compare(first: Saved, second: Saved) -> Comparison:
    a, b = _side(first), _side(second)
    joules = [Metric.parse("energy").value(side.summary) for side in (a, b)]
    shared = [name for name in a.summary.classes if name in b.summary.classes]
    return Comparison(
        simulated=a.simulated or b.simulated,
        a=a,
        b=b,
        change={"joules_per_output_token": change_share(*joules)} | _changes(a.summary, b.summary),
        class_changes={name: _changes(a.summary.classes[name], b.summary.classes[name]) for name in shared},
        findings=[*_broken_text("A", first), *_broken_text("B", second)],
        notes=_doubts(first, second, a, b),
    )


def target_of(saved: Saved) -> str | None:
    if not saved.study:
        return None
    target = saved.study.engine
    simulated = " on ".join(filter(None, [target.model, target.simulate])) if target.simulate else None
    return ", ".join(filter(None, [simulated, target.url, shlex.join(target.command)]))


def _side(saved: Saved) -> Side:
    if not saved.summary:
        raise PerwattError(f"{saved.folder} holds no figures to compare: none of its runs finished.")
    result = saved.result
    return Side(
        folder=str(saved.folder),
        simulated=result.simulated,
        profile_grade=result.profile_grade,
        goal=result.goal,
        target=target_of(saved),
        settings=dict(saved.settings),
        summary=Summary(**{name: getattr(saved.summary, name) for name in Summary.__struct_fields__}),
    )


def _broken_text(name: str, saved: Saved) -> list[Finding]:
    found = [finding for finding in saved.result.findings if finding.code == "bad-output"]
    return [replace(finding, evidence=f"In {name}: {finding.evidence}") for finding in found]


def _changes(a: ClassSummary, b: ClassSummary) -> dict[str, float | None]:
    latencies = {
        figure: change_share(Metric.parse(figure).latency_s(a), Metric.parse(figure).latency_s(b))
        for figure in LATENCIES
    }
    return {"output_tokens_per_s": change_share(a.output_tokens_per_s, b.output_tokens_per_s)} | latencies


def _doubts(first: Saved, second: Saved, a: Side, b: Side) -> list[str]:
    doubts = []
    if a.simulated != b.simulated:
        doubts.append("One side is simulated and the other measured, so a difference may be the simulator's error.")
    if first.study and second.study and first.study.workload != second.study.workload:
        doubts.append("The workloads differ, so a difference need not come from the server.")
    if lone := sorted(set(a.summary.classes) ^ set(b.summary.classes)):
        doubts.append(f"Only one side has the class {', '.join(lone)}.")
    if len(a.summary.gpus) != len(b.summary.gpus):
        doubts.append(f"The energy figures cover {len(a.summary.gpus)} GPUs in A and {len(b.summary.gpus)} in B.")
    if "chunks" in (a.summary.token_source, b.summary.token_source):
        doubts.append("One side's tokens were estimated from chunks, which may hold several each.")
    return [*doubts, "The runs were not interleaved, so a small difference may be noise. `perwatt tune` proves one."]
