"""A run that perwatt measured, as evidence."""

from msgspec.structs import replace

from perwatt.analysis.gpu_series import within
from perwatt.doctor.evidence import Evidence, Launch, Request
from perwatt.engines.command import parsed_once
from perwatt.engines.defaults import flags_under
from perwatt.knobs.families import ENV, ROUTER
from perwatt.records.diagnosis import Benchmark
from perwatt.records.errors import InputError
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import RequestRecord, Run
from perwatt.records.settings import Settings, without_defaults
from perwatt.records.summary import Summary
from perwatt.workload.sharing import repeated_share


def run_evidence(run: Run, summary: Summary, facts: RigFacts, settings: Settings) -> Evidence:
    start_s, end_s = run.window_start_s, run.window_end_s
    gpus = [within(gpu, (start_s, end_s)) for gpu in run.gpus]
    engines = [replace(e, samples=[s for s in e.samples if start_s <= s.t_s <= end_s]) for e in run.engines]
    open_s = sum(max(0, min(r.ended_s, end_s) - max(r.sent_s, start_s)) for r in run.requests)
    # Our own router may hold requests back, and then the engine is meant to see fewer than were sent.
    held_back = "max-in-flight" in ROUTER.values(settings)
    return Evidence(
        gpus=[gpu for gpu in gpus if gpu.samples],
        engines=[engine for engine in engines if engine.samples],
        launch=_launch(facts, settings),
        benchmark=benchmark_of(summary),
        requests=[
            _request(r, run, facts, settings) for r in run.requests if r.status != "failed" and r.ended_s > start_s
        ],
        in_flight=open_s / (end_s - start_s) if end_s > start_s and not held_back else None,
        chosen=without_defaults(settings),
        cache_use=_cache_use(run, summary),
        open_loop=all(not kind.concurrency and (kind.rate or kind.trace) for kind in run.load.classes.values()),
        run=run,
        summary=summary,
        simulated=run.simulated,
        same_time=True,
    )


def _cache_use(run: Run, summary: Summary) -> tuple[float, float] | None:
    if len(run.engines) < 2 or summary.cached_prompt_share is None:
        return None
    try:
        repeated = repeated_share(run.load, {name: part.requests.sent for name, part in summary.classes.items()})
    except InputError:  # a stored result's trace may be gone
        return None
    return None if repeated is None else (summary.cached_prompt_share, repeated)


def benchmark_of(summary: Summary) -> Benchmark:
    return Benchmark(
        requests_ok=summary.requests.ok,
        requests_failed=summary.requests.failed,
        duration_s=summary.duration_s,
        prompt_tokens=summary.prompt_tokens,
        output_tokens=summary.output_tokens,
        output_tokens_per_s=summary.output_tokens_per_s,
        ttft_p50_s=summary.ttft_s.p50,
        ttft_p99_s=summary.ttft_s.p99,
        tpot_mean_s=summary.tpot_s.mean,
        e2e_mean_s=summary.e2e_s.mean,
    )


def _launch(facts: RigFacts, settings: Settings) -> Launch:
    flags = flags_under(settings, facts) if facts.engine and (facts.command or facts.simulated) else None
    command = (
        parsed_once(facts.command, facts.engine).with_settings(ENV.part(settings))
        if facts.command and facts.engine
        else None
    )
    variables = Launch.telling(command.variables) if command else {}
    return Launch(
        engine=facts.engine, version=facts.version, model=facts.model, flags=flags, variables=variables, started=True
    )


def _request(record: RequestRecord, run: Run, facts: RigFacts, settings: Settings) -> Request:
    kind = run.load.classes[record.class_name]
    header = next((value for name, value in kind.headers.items() if name.lower() == "x-vllm-priority"), "")
    priority = int(header) if header.removeprefix("-").isdecimal() else kind.fields.get("priority")
    below = ROUTER.values(settings).get("priority-below")
    urgency = priority * facts.priorities.get("high", -1) if isinstance(priority, int) else 0
    return Request(
        sent_s=record.sent_s,
        first_token_s=record.ended_s if record.first_token_s is None else record.first_token_s,
        prompt_tokens=(record.prompt_tokens or 0) - (record.cached_tokens or 0),
        urgency=1 if below and (record.prompt_tokens or below) < below else urgency,
        warm_up=not record.measured,
        ttft_slo_s=min((limit for figure, limit in kind.limits.items() if figure.startswith("ttft")), default=None),
    )
