"""A diagnosis in the terminal: the verdict, what was read, and why."""

from collections.abc import Iterator

from perwatt.records.diagnosis import Diagnosis, GpuReading
from perwatt.report.screen import Screen
from perwatt.wording.phrases import SIMULATED, number, seconds
from perwatt.wording.table import Table

FEW_ROWS = 16  # A table of more GPUs than this would push the advice out of sight.


def show_diagnosis(diagnosis: Diagnosis) -> None:
    screen = Screen()
    ill = any(finding.severity == "problem" for finding in diagnosis.findings)
    screen.text(diagnosis.verdict, style="bold red" if ill else "bold")
    screen.text(SIMULATED.format(grade="") if diagnosis.simulated else None, style="yellow")
    screen.findings(diagnosis.findings, notes="evidence" if ill else "whole")
    for table in _readings(diagnosis):
        screen.table(table, detail=len(table.rows) > FEW_ROWS)
    screen.items("Notes", diagnosis.notes)
    open_questions = [f"{each.code}: {each.missing} Run: {each.command}" for each in diagnosis.undecided]
    screen.items("Can't tell", open_questions, detail=ill)
    screen.gap()
    ruled_out = ", ".join(dict.fromkeys(each.code for each in diagnosis.ruled_out))
    screen.text(f"Ruled out: {ruled_out}." if ruled_out else None)
    screen.items("Ruled out", [f"{each.code}: {each.evidence}" for each in diagnosis.ruled_out], detail=True)
    screen.items("Read", diagnosis.sources, detail=True)
    if diagnosis.undecided and not ill:
        screen.next(f"for {diagnosis.undecided[0].code}, run `{diagnosis.undecided[0].command}`")
    screen.show()


def _readings(diagnosis: Diagnosis) -> Iterator[Table]:
    several = len({each.host for each in diagnosis.gpus} | {each.host for each in diagnosis.engines}) > 1
    gpus = [row for gpu in diagnosis.gpus for row in _gpu_rows(gpu, several)]
    yield Table("", ["GPU (means)", "power W", "SM MHz", "busy", "temp", "readings"], gpus)
    hosts = dict.fromkeys(gpu.host for gpu in diagnosis.gpus)
    if len(hosts) > 1 and all(gpu.power_w for gpu in diagnosis.gpus):
        power = {host: sum(gpu.power_w or 0 for gpu in diagnosis.gpus if gpu.host == host) for host in hosts}
        rows = [[str(host), number(watts)] for host, watts in [*power.items(), ("all", sum(power.values()))]]
        yield Table("", ["Machine", "power W"], rows)
    engines = [
        [
            f"{engine.host} {engine.name}" if several and engine.host else engine.name,
            number(engine.running),
            number(engine.waiting),
            number(engine.kv_usage and 100 * engine.kv_usage, "%"),
            number(engine.output_tokens_per_s),
            number(engine.readings),
        ]
        for engine in diagnosis.engines
    ]
    yield Table("", ["Engine (means)", "running", "waiting", "KV cache", "tokens/s", "readings"], engines)
    results = [
        [each.model or "result", number(each.output_tokens_per_s), *map(seconds, (each.ttft_p50_s, each.ttft_p99_s))]
        for each in diagnosis.benchmarks
    ]
    yield Table("", ["Benchmark", "tokens/s", "TTFT p50", "TTFT p99"], results)


def _gpu_rows(gpu: GpuReading, several: bool) -> Iterator[list[str]]:
    """A GPU that was both loaded and idle gets a row for each state."""
    name = (gpu.host if several else None, gpu.index, (gpu.name or "unnamed").removeprefix("NVIDIA "))
    idle_readings = gpu.idle_readings if gpu.idle_readings < gpu.readings else 0
    yield [
        " ".join(str(part) for part in name if part is not None),
        _out_of(gpu.power_w, gpu.power_limit_w),
        _out_of(gpu.sm_clock_mhz and round(gpu.sm_clock_mhz), gpu.max_sm_clock_mhz),
        number(gpu.utilization_pct and round(gpu.utilization_pct), "%"),
        number(gpu.temperature_c and round(gpu.temperature_c), "°C"),
        number(gpu.readings - idle_readings),
    ]
    if idle_readings:
        yield ["  when idle", number(gpu.idle_power_w), "", "", "", number(idle_readings)]


def _out_of(value: float | None, top: float | None) -> str:
    return f"{number(value)} of {top:,.0f}" if top and value is not None else number(value)
