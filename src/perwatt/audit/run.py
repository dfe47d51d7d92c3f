"""From a fleet's history to the audit's result."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, get_args

import numpy as np

from perwatt.audit import measured
from perwatt.audit.history import History, ModelHistory, open_source, read_history
from perwatt.audit.options import HEADROOM, MOST_ERROR, Forecast, Outcome
from perwatt.audit.question import Question
from perwatt.audit.selector import format_matchers
from perwatt.audit.series import Values
from perwatt.audit.target import Hardware, NoTwin, definition_of, hardware_of, own_command, twin_of
from perwatt.audit.twin import Twin
from perwatt.host.secrets import redact
from perwatt.knobs.families import ENGINE
from perwatt.records.audit_result import AuditResult, ModelAudit, ModelOption, Option, OptionName, Total, Use
from perwatt.records.note import Note, with_notes
from perwatt.records.units import format_seconds

DAY_S = 86400


@dataclass(frozen=True)
class _Audited:
    """A model's result, and what the fleet's total needs of it."""

    result: ModelAudit
    model: ModelHistory
    power_w: dict[str, Values]  # in each step, by option, and as it was under ""


def audit(question: Question, say: Callable[[str], None]) -> AuditResult:
    source = open_source(question.prometheus, question.since_s)
    say(f"Reading {source.name}. Nothing is changed.")
    history = read_history(source, question.only)
    notes = list(history.notes)
    audited = []
    for number, model in enumerate(history.models, 1):
        say(f"Simulating the options of {model.service.model} ({number} of {len(history.models)}).")
        audited.append(_audit_model(model, question, notes.append))
    audited.sort(key=lambda each: (-(each.result.gpus or 0), each.result.model))
    first_s, last_s = history.grid.ends_s[history.covered][[0, -1]] - [history.grid.step_s, 0]
    result = AuditResult(
        source=source.name,
        start=datetime.fromtimestamp(first_s, UTC).isoformat(),
        end=datetime.fromtimestamp(last_s, UTC).isoformat(),
        duration_s=float(last_s - first_s),
        scrape_interval_s=history.scrape_s,
        total=_total(audited, question),
        models=[each.result for each in audited],
    )
    return with_notes(result, [*notes, *_fleet_notes(result, history, question)])


def _audit_model(model: ModelHistory, question: Question, note: Callable[[Note], None]) -> _Audited:
    name, power_w, idle_w = model.service.model, measured.metered_power_w(model), measured.idle_power_w(model)
    hardware, errors = hardware_of(model, question), {}
    options: dict[OptionName, tuple[ModelOption, Values]] = {}
    try:
        twin, simulated = twin_of(model, question)
        forecast = Forecast(model, twin, power_w)
        errors = forecast.errors
        if forecast.too_far_off:
            raise NoTwin(_how_far_off(forecast.too_far_off, simulated, has_file=bool(question.definitions)))
        hardware, power_w, idle_w = simulated, forecast.power_w, idle_w or forecast.baseline.idle_w
        for outcome in forecast.outcomes(question.slo):
            options[outcome.name] = _option(model, outcome, power_w, twin, question), outcome.power_w
        if (obstacle := twin.facts.pace_obstacle) and model.demand.any():
            note(Note("not-paceable", "warning", f"{name} has no option with a pace, such as flat latency. {obstacle}"))
    except NoTwin as cause:
        lacks = "no figure for energy" if power_w is None else "no options"
        note(Note("not-simulated", "warning", f"{name} has {lacks}: {cause}"))
    for each in _model_notes(model, hardware, power_w):
        note(each)
    width, sampled, requests = hardware.gpus_each, model.sampled, model.mean(model.total("finished"))
    mean_w = None if power_w is None else model.mean(power_w)
    result = ModelAudit(
        model=name,
        namespace=model.service.namespace or None,
        cluster=model.service.cluster or None,
        engine=model.latest.engine,
        replicas=len(model.current),
        gpu=hardware.name,
        gpu_source=hardware.source,
        **_use(model, _gpus_now(model, width), _mean_gpus(model, width), power_w, question),
        mean_rate_per_s=requests,
        peak_rate_per_s=float(measured.peaks(model, model.minutes).max()),
        mean_prompt_tokens=model.mean_tokens("prompt_tokens") or None,
        mean_output_tokens=model.mean_tokens("output_tokens") or None,
        cached_prompt_share=sampled.cached_share if "cache_hits" in sampled.totals and requests else None,
        acceptance=sampled.acceptance,
        ttft_mean_s=sampled.ratio("ttft_total_s", "first_tokens") or None,
        ttft_p95_s=sampled.p95_s("ttft_buckets"),
        tpot_mean_s=measured.tpot_s(model),
        e2e_p95_s=sampled.p95_s("e2e_buckets"),
        idle_share=measured.idle_share(model),
        idle_energy_share=min(1.0, idle_w * model.mean(model.counts) / mean_w) if idle_w and mean_w else None,
        hours=measured.by_hour(model, power_w),
        simulator_error=errors,
        options=[option for option, _ in options.values()],
    )
    steps_w: dict[str, Values] = {name: watts for name, (_, watts) in options.items()}
    return _Audited(result, model, {} if power_w is None else {"": power_w, **steps_w})


def _how_far_off(errors: dict[str, float], hardware: Hardware, *, has_file: bool) -> str:
    words = {"tpot": "TPOT", "power": "power"}
    off = " and ".join(f"{words[name]} is {abs(e):.0%} {'above' if e > 0 else 'below'}" for name, e in errors.items())
    if hardware.source == "guessed":
        way_out = "The GPU was a guess: name it with --simulate GPU:COUNT."
    else:
        way_out = "Measure it with `perwatt tune`." if has_file else "Its real flags may help: give them with --from."
    return f"the simulator's {off} the measured, and the limit is {MOST_ERROR:.0%}. {way_out}"


def _gpus_now(model: ModelHistory, width: int | None) -> int | None:
    unmetered = sum(not replica.gpus for replica in model.current)
    return width and len({uuid for replica in model.current for uuid in replica.gpus}) + width * unmetered


def _mean_gpus(model: ModelHistory, width: int | None) -> float | None:
    return width and sum(model.mean(replica.present * 1.0) * (len(replica.gpus) or width) for replica in model.replicas)


def _use(
    model: ModelHistory, gpus: int | None, mean_gpus: float | None, power_w: Values | None, question: Question
) -> dict[str, Any]:
    """The fields of a `Use`."""
    kwh = None if power_w is None else model.mean(power_w) * measured.HOURS / 1000
    rent, price = question.price_per_gpu_hour, question.price_per_kwh
    return {
        "gpus": gpus,
        "mean_gpus": mean_gpus,
        "kwh_per_day": kwh,
        "peak_power_w": None if power_w is None else measured.peak_power_w(model, power_w),
        "rent_per_day": mean_gpus * measured.HOURS * rent if rent and mean_gpus is not None else None,
        "electricity_per_day": kwh * price if price and kwh is not None else None,
    }


def _option(model: ModelHistory, outcome: Outcome, before_w: Values, twin: Twin, question: Question) -> ModelOption:
    width, resized = len(twin.facts.gpus), outcome.replicas is not model.counts
    replicas = int(outcome.replicas.max()) if resized else len(model.current)
    gpus = replicas * width if resized else _gpus_now(model, width)
    mean_gpus = model.mean(outcome.replicas) * width if resized else _mean_gpus(model, width)
    return ModelOption(
        name=outcome.name,
        settings=dict(outcome.settings),
        gain=1 - model.mean(outcome.power_w) / model.mean(before_w),
        replicas=replicas,
        replicas_by_hour=outcome.by_hour,
        latency_change=outcome.latency_change,
        command=redact(shlex.join(_proof(model, outcome, twin, question, resized=resized))),
        **_use(model, gpus, mean_gpus, outcome.power_w, question),
    )


def _proof(model: ModelHistory, outcome: Outcome, twin: Twin, question: Question, *, resized: bool) -> Iterator[str]:
    """The command that measures an option on a free GPU."""
    yield from ("perwatt", "sweep" if resized else "tune")
    found = definition_of(model, question)
    if found and not found.obstacles:
        yield from ("--from", f"{found.path}:{found.name}")
    yield from (word for given in question.prometheus for word in ("--prometheus", given))
    if question.since_s:
        yield from (
            "--since",
            f"{question.since_s / DAY_S:g}d" if question.since_s % DAY_S == 0 else f"{question.since_s:.0f}s",
        )
    if only := [*question.only, *model.latest.place]:
        yield from ("--match", format_matchers(dict.fromkeys(only)))
    yield from ("--model", model.service.model)
    if head := outcome.settings.get(ENGINE.knob("speculative-config"), {}).get("model"):
        yield from ("--draft", head)
    if outcome.name == "flat-latency-quantized":
        yield "--quantize"
    if limits := [
        f"{metric}={f'{round(1000 * each, 1):g}ms' if each else 'none'}" for metric, each in outcome.slo.items()
    ]:
        yield from ("--slo", ",".join(limits))
    if not found:
        yield from ("--", *twin.study.engine.command)
        if twin.facts.model != model.service.model:
            yield f"--served-model-name={model.service.model}"
    elif found.obstacles:  # No trial can start from this file, so the engine's own command stands in for it.
        yield from ("--", *own_command(found))


def _total(audited: Sequence[_Audited], question: Question) -> Total:
    def summed(name: str) -> dict[str, Any]:
        uses: list[Use] = [next((o for o in each.result.options if o.name == name), each.result) for each in audited]
        steps_w = [each.power_w.get(name, each.power_w[""]) for each in audited if each.power_w]
        counted = [use for use in uses if use.gpus is not None]
        gpus = sum(use.gpus or 0 for use in counted) - shared if counted else None
        mean_gpus = sum(use.mean_gpus or 0 for use in counted) - shared if counted else None
        return _use(audited[0].model, gpus, mean_gpus, np.sum(steps_w, axis=0) if steps_w else None, question)

    held = [{uuid for replica in each.model.current for uuid in replica.gpus} for each in audited]
    shared = sum(map(len, held)) - len(set().union(*held))  # GPUs that several models have counted
    now, options = summed(""), []
    for name in get_args(OptionName):
        if having := [option for each in audited for option in each.result.options if option.name == name]:
            metrics = dict.fromkeys(metric for option in having for metric in option.latency_change)
            worst = {metric: max(option.latency_change.get(metric, -1) for option in having) for metric in metrics}
            use = summed(name)
            options.append(
                Option(name=name, gain=1 - use["kwh_per_day"] / now["kwh_per_day"], latency_change=worst, **use)
            )
    idle_kwh = [(each.result.idle_energy_share or 0) * (each.result.kwh_per_day or 0) for each in audited]
    return Total(
        **now, idle_energy_share=sum(idle_kwh) / now["kwh_per_day"] if any(idle_kwh) else None, options=options
    )


def _model_notes(model: ModelHistory, hardware: Hardware, power_w: Values | None) -> Iterator[Note]:
    name = model.service.model
    if hardware.source != "dcgm" and power_w is not None:
        guess = " That is a guess from its TPOT: name the GPUs with --simulate GPU:COUNT."
        yield Note(
            "power-simulated",
            "warning",
            f"{name} has no GPU metrics, so its power is simulated, on {hardware.gpus_each} x {hardware.name} a "
            f"replica.{guess if hardware.source == 'guessed' else ''}",
        )
    elif hardware.source == "dcgm" and (unmetered := sum(not replica.gpus for replica in model.current)):
        yield Note(
            "replicas-unmetered",
            "warning",
            f"{unmetered} of the replicas of {name} have no GPU metrics, and are taken to be like the others.",
        )
    if model.current and not model.demand.any():
        yield Note("no-traffic", "advice", f"{name} served no request in the whole period.")
    elif unused := [replica.name for replica in model.current if not model.load_of(replica).any()]:
        yield Note("replica-unused", "advice", f"{name} has replicas that got no request: {', '.join(unused[:3])}.")


def _fleet_notes(result: AuditResult, history: History, question: Question) -> Iterator[Note]:
    names = {option.name for option in result.total.options}
    if names & {"fewer-replicas", "replicas-by-hour"}:
        yield Note(
            "bursts-unseen",
            "advice",
            f"Bursts shorter than the scrape interval of {format_seconds(history.scrape_s)} don't show, so replicas "
            f"are sized for {HEADROOM:g} times the peak.",
        )
        if result.duration_s < 0.95 * DAY_S:
            short = f"The period is only {format_seconds(result.duration_s)}, so it may lack the day's peak."
            yield Note("short-period", "warning", short)
    if names & {"flat-latency", "flat-latency-quantized"}:
        assumed = "Flat latency rests on an assumed acceptance of draft tokens, and no output was checked."
        yield Note("acceptance-assumed", "advice", assumed)
    if other := sorted({model.model for model in result.models if model.engine != "vllm" and model.options}):
        yield Note(
            "simulated-as-vllm", "advice", f"The options of {', '.join(other)} are simulated on vLLM's scheduler."
        )
    matched = [definition_of(model, question) for model in history.models]
    if unmatched := [found.name for found in question.definitions if found not in matched]:
        yield Note(
            "file-unmatched", "advice", f"No model in the metrics is served by {', '.join(unmatched)} of --from."
        )
