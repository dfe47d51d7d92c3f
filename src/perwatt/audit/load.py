"""`--prometheus` as a study's load: a model's busiest day, written out as a trace that the result folder keeps."""

import io
import math
from collections.abc import Callable
from pathlib import Path
from random import Random

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from perwatt.audit import measured
from perwatt.audit.history import ModelHistory, open_source, read_history
from perwatt.audit.selector import parse_matchers
from perwatt.audit.series import Values
from perwatt.audit.target import served_names
from perwatt.audit.twin import request_class
from perwatt.engines.command import command_of
from perwatt.hardware.models import known_model
from perwatt.host.files import write_file
from perwatt.records.errors import InputError
from perwatt.records.load import Distribution, RequestClass
from perwatt.records.study import Study, Target
from perwatt.records.units import format_seconds
from perwatt.results.new_folder import PROMETHEUS_TRACES, unused_folder
from perwatt.workload.lengths import draw

DAY_S = 86400
BURSTS = 1.2  # times the busiest minute: room for bursts that are too short for the scrapes to show
MOST_ROWS = 2_000_000  # A busier day is played from every second or third minute.
DRAWN_LENGTHS = 10_000
LENGTHS_S = 1800  # The mean lengths are followed over this time.


def with_prometheus_load(
    study: Study, begun: Study | None, folder: Path, say: Callable[[str], None], *, sizes_fleet: bool
) -> Study:
    """A study that has `begun` keeps its trace. With `sizes_fleet`, the peak is that of all replicas."""
    workload, target, peak_per_s = dict(study.workload), study.engine, 0.0
    for name, asked in study.workload.items():
        if not asked.prometheus or asked.trace:
            continue
        if begun and (found := begun.workload.get(name)) and found.prometheus:
            peak_per_s, served = begun.peak_rate or 0.0, None
        else:
            with unused_folder(folder):
                model = _read_model(asked, target, say)
                found, own_per_s = _write_day(
                    model, target, folder / PROMETHEUS_TRACES / f"{name}.csv", study.seed, say
                )
            peak_per_s += BURSTS * (float(measured.peaks(model, model.minutes).max()) if sizes_fleet else own_per_s)
            served = model.service.model
        workload[name] = replace(
            asked,
            trace=found.trace,
            shared_prefix=asked.shared_prefix or found.shared_prefix,
            acceptance=found.acceptance if asked.acceptance is None else asked.acceptance,
        )
        if target.simulate:
            target = replace(target, model=begun.engine.model if begun else _model_to_simulate(target, served))
    return replace(study, engine=target, workload=workload, peak_rate=study.peak_rate or round(peak_per_s, 3) or None)


def _model_to_simulate(target: Target, served: str | None) -> str | None:
    """--model may have been only the name in the metrics, where a command names the real one."""
    if target.command:
        return None if target.model == served else target.model
    return target.model or served


def _read_model(asked: RequestClass, target: Target, say: Callable[[str], None]) -> ModelHistory:
    only = parse_matchers(asked.match or "")
    source = open_source(asked.prometheus, asked.since_s)
    say(f"Reading the traffic from {source.name}. Nothing is changed.")
    history = read_history(source, only, with_gpus=False)
    for note in history.notes:
        say(note.text)
    busy = [model for model in history.models if model.demand.any()]
    if not busy:
        raise InputError(f"{source.name} shows no request in this period. Give a longer --since.")
    chosen = _named(busy, target)
    if len(chosen) != 1:
        listed = ", ".join(sorted("/".join(filter(None, model.service)) for model in chosen or busy)[:10])
        way_out = (
            "--match 'namespace=\"NAME\"'" if len({each.service.model for each in chosen}) == 1 else "--model NAME"
        )
        raise InputError(f"{source.name} has the traffic of {listed}. Choose one with {way_out}.")
    return chosen[0]


def _named(models: list[ModelHistory], target: Target) -> list[ModelHistory]:
    """By the name in the metrics, or else by the model behind it. The only model serves for any other."""
    command = command_of(target)
    names = [target.model] if target.model else served_names(command) if command else []
    if by_name := [model for model in models if model.service.model in names]:
        return by_name
    shapes = {shape.name for name in names if (shape := known_model(name))}
    alike = [model for model in models if (shape := known_model(model.service.model)) and shape.name in shapes]
    return alike or (models if len(models) == 1 or not names else [])


def _write_day(
    model: ModelHistory, target: Target, path: Path, seed: int, say: Callable[[str], None]
) -> tuple[RequestClass, float]:
    """The class that plays it, and its peak. A trial of one replica gets the share that one had."""
    whole = (target.replicas or 1) > 1
    serving = np.sum([replica.present for replica in model.replicas if model.load_of(replica).any()], axis=0)
    shares = np.ones(model.grid.count) if whole else 1 / np.maximum(serving, 1)
    rates = model.minutes * shares[:, None]
    steps, traffic = _busiest_day(model, rates), request_class(model)
    parts = rates.shape[1]
    minute_s, of_step, day = model.grid.step_s / parts, np.repeat(steps, parts), rates[steps].ravel()
    stride = math.ceil(day.sum() * minute_s / MOST_ROWS)
    kept = slice(int(day.argmax()) % stride, None, stride)
    draws = np.random.default_rng(seed)
    # The measured minutes have their chance in them already. Only the split among replicas adds to it.
    arrived = np.diff(np.rint(np.cumsum([0, *model.minutes[steps].ravel()[kept]]) * minute_s)).astype(int)
    counts = draws.binomial(arrived, shares[of_step[kept]])
    if counts.sum() < 2:
        raise InputError(f"{model.service.model} served too few requests to make a trace of. Give --rate N instead.")
    minutes = np.repeat(np.arange(len(counts)), counts)
    columns = [np.sort(minutes + draws.random(len(minutes))) * minute_s]
    for counter, lengths in (("prompt_tokens", traffic.prompt_tokens), ("output_tokens", traffic.output_tokens)):
        columns.append(_lengths(lengths or 1, _length_factors(model, counter)[of_step[kept][minutes]], draws))
    text = io.BytesIO()
    np.savetxt(text, np.transpose(columns), "%.3f,%d,%d", header="timestamp,input_tokens,output_tokens", comments="")
    write_file(path, text.getvalue())
    whose = "all its replicas" if whole else "one of its replicas"
    say(f"The load is the busiest {format_seconds(len(day) * minute_s)} of {model.service.model}, for {whose}.")
    return replace(traffic, trace=str(path.absolute())), float(measured.peaks(model, rates)[steps].max())


def _busiest_day(model: ModelHistory, rates: Values) -> NDArray[np.intp]:
    """A day of the steps that were scraped, with the most work at its middle if the period allows."""
    steps, count = np.flatnonzero(model.covered), DAY_S // model.grid.step_s
    work = measured.peaks(model, rates * model.demand / np.maximum(model.minutes, 1e-9))
    first = max(0, min(int(work[steps].argmax()) - count // 2, len(steps) - count))
    return steps[first : first + count]


def _length_factors(model: ModelHistory, counter: str) -> Values:
    """How much longer than usual the requests around each step were."""
    window = np.ones(min(max(1, LENGTHS_S // model.grid.step_s), model.grid.count))
    tokens, requests = (np.convolve(model.total(each), window, "same") for each in (counter, "finished"))
    usual = requests * model.mean_tokens(counter)
    factors: Values = np.divide(tokens, usual, out=np.ones_like(usual), where=usual > 0)
    return factors


def _lengths(lengths: int | Distribution, factors: Values, draws: np.random.Generator) -> Values:
    """None is longer than the histogram allows, so that each still fits the model's context."""
    rng = Random(0)
    pool = np.array([draw(lengths, rng) for _ in range(DRAWN_LENGTHS)])
    drawn: Values = np.clip(np.rint(draws.choice(pool, len(factors)) * factors), 1, pool.max())
    return drawn
