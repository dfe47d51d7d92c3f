"""perwatt's own results. With the raw runs beside it, a result is judged afresh."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perwatt.analysis.summary import summarize
from perwatt.doctor.diagnose import diagnose
from perwatt.doctor.evidence import Evidence, Launch
from perwatt.doctor.launch import launch_of
from perwatt.doctor.own_run import benchmark_of, run_evidence
from perwatt.engines.known import ENGINES
from perwatt.host.files import read_json
from perwatt.records.finding import Finding
from perwatt.records.gpu import Gpu, GpuHistory, GpuSample
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import Run
from perwatt.records.settings import Settings
from perwatt.records.study import Study, Target
from perwatt.records.summary import Summary
from perwatt.results.read import Saved, result_in, shown_run
from perwatt.results.runs import read_run


def result_evidence(document: dict[str, Any], path: Path) -> Evidence:
    """Of a `tune`, it is the best settings that are judged."""
    result = result_in(document, "it", path.parent)
    saved = Saved(path.parent, result, _study_in(path.parent) if path.name == "result.json" else None)
    summary, settings = saved.summary, saved.settings
    if path.name == "result.json" and (run := shown_run(saved)):
        evidence = _run_evidence(run, saved.study, settings)
    else:
        evidence = Evidence(
            gpus=_gpus(summary), benchmark=benchmark_of(summary) if summary else None, chosen=dict(settings)
        )
    return replace(_without_run(evidence, result.findings), machine=path.parent.name, simulated=result.simulated)


def run_file_evidence(path: Path) -> Evidence:
    evidence = _run_evidence(read_run(path), _study_in(path.parent.parent), {})
    return _without_run(evidence, diagnose([evidence])[0])


def _without_run(evidence: Evidence, findings: list[Finding]) -> Evidence:
    """Evidence from files may be saved and shared, so it carries the run's findings in place of the run."""
    return replace(evidence, run=None, summary=None, carried=findings)


def _study_in(folder: Path) -> Study | None:
    return read_json(folder / "study.json", Study) if (folder / "study.json").is_file() else None


def _run_evidence(run: Run, study: Study | None, settings: Settings) -> Evidence:
    target = study.engine if study else Target()
    launch = Launch(engine="vllm" if run.simulated else target.kind)
    if target.command:
        launch = launch_of(target.command, here=False, kind=target.kind)
    facts = RigFacts(
        engine=launch.engine,
        model=target.model or launch.model,
        command=target.command,
        flags=launch.flags or {},
        priorities=ENGINES[launch.engine].priorities if launch.engine else {},
        simulated=run.simulated,
    )
    return run_evidence(run, summarize(run), facts, settings)


def _gpus(summary: Summary | None) -> list[GpuHistory]:
    return [
        GpuHistory(
            info=Gpu(uuid=gpu.uuid, name=gpu.name or "", host=gpu.host, index=index, power_limit_w=gpu.power_limit_w),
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
