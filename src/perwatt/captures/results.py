"""perwatt's own results. With the raw runs beside it, a result is judged afresh."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perwatt.analysis.summary import summarize
from perwatt.captures.evidence import Evidence, Launch
from perwatt.captures.launch import launch_of
from perwatt.captures.own_run import benchmark_of, run_evidence
from perwatt.engines.known import ENGINES
from perwatt.records.gpu import Card, GpuHistory, GpuSample
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import Run
from perwatt.records.settings import Settings
from perwatt.records.study import Study
from perwatt.records.summary import Summary
from perwatt.records.tune_result import TuneResult
from perwatt.report.folder import result_in
from perwatt.system.files import read_json


def result_evidence(document: dict[str, Any], path: Path) -> Evidence:
    """Of a `tune`, it is the best settings that are judged."""
    result = result_in(document, "it")
    folder = path.parent
    runs = sorted(folder.glob("runs/*.json.gz")) if path.name == "result.json" else []
    summary: Summary | None
    if isinstance(result, TuneResult):
        summary, settings = result.best.summary, result.best.settings
        runs = [run for run in runs if f"runs/{run.name}" in result.best.runs]
    else:
        summary, settings = result, result.settings
    # `rate: auto` leaves several runs, and the one reported need not be the last.
    if runs and (isinstance(result, TuneResult) or len(runs) == 1):
        evidence = run_file_evidence(runs[-1], settings)
    else:
        evidence = Evidence(gpus=_gpus(summary), benchmark=benchmark_of(summary) if summary else None, chosen=settings)
    return replace(evidence, machine=folder.name, carried=result.findings, simulated=result.simulated)


def run_file_evidence(path: Path, settings: Settings) -> Evidence:
    run, study_file = read_json(path, Run), path.parent.parent / "study.json"
    target = read_json(study_file, Study).engine if study_file.is_file() else None
    launch = Launch(engine="vllm" if run.simulated else target.kind if target else None)
    if target and target.command:
        launch = launch_of(target.command, here=False, kind=target.kind)
    facts = RigFacts(
        engine=launch.engine,
        model=(target and target.model) or launch.model,
        command=target.command if target else (),
        flags=launch.flags or {},
        priorities=ENGINES[launch.engine].priorities if launch.engine else {},
        simulated=run.simulated,
    )
    return run_evidence(run, summarize(run), facts, settings)


def _gpus(summary: Summary | None) -> list[GpuHistory]:
    return [
        GpuHistory(
            card=Card(uuid=gpu.uuid, name=gpu.name or "", host=gpu.host, index=index, power_limit_w=gpu.power_limit_w),
            samples=[
                GpuSample(
                    t_s=0,
                    power_w=gpu.mean_power_w,
                    sm_clock_mhz=gpu.sm_clock_mhz,
                    utilization_pct=gpu.utilization_pct,
                    temperature_c=gpu.temperature_c,
                )
            ],
        )
        for index, gpu in enumerate(summary.gpus if summary else [])
    ]
