"""A model's figures as they were measured."""

import numpy as np
from numpy.typing import NDArray

from perwatt.audit.history import ModelHistory, hardware_of
from perwatt.audit.series import Values
from perwatt.records.audit_result import Hour
from perwatt.workload.levels import PEAK_S

HOURS = 24
PEAK_POWER_S = 300  # dcgm-exporter reads a GPU twice a minute, so a shorter mean is mostly noise.
LOAD_BINS = 20


def hours_of(model: ModelHistory, ahead_s: float = 0.0) -> NDArray[np.int64]:
    """The hour of the day, in UTC, of the middle of each step."""
    return np.array((model.grid.ends_s - model.grid.step_s / 2 - ahead_s) // 3600 % HOURS, np.int64)


def peaks(model: ModelHistory, minutes: Values) -> Values:
    """The busiest minute of each step. Steps that are shorter than a minute are averaged over one."""
    return _smoothed(minutes.max(axis=1), PEAK_S / model.grid.step_s)


def peak_power_w(model: ModelHistory, power_w: Values) -> float:
    return float(_smoothed(power_w[model.covered], PEAK_POWER_S / model.grid.step_s).max())


def _smoothed(values: Values, steps: float) -> Values:
    count = min(max(1, round(steps)), max(1, len(values) // 2))
    return np.convolve(values, np.ones(count) / count, "same")


def by_hour(model: ModelHistory, power_w: Values | None) -> list[Hour]:
    rates, busiest, hours = model.total("finished"), peaks(model, model.minutes), hours_of(model)
    return [
        Hour(
            hour=hour,
            mean_rate_per_s=float(rates[steps].mean()) if steps.any() else None,
            peak_rate_per_s=float(busiest[steps].max()) if steps.any() else None,
            mean_power_w=float(power_w[steps].mean()) if steps.any() and power_w is not None else None,
        )
        for hour in range(HOURS)
        for steps in [model.covered & (hours == hour)]
    ]


def tpot_s(model: ModelHistory) -> float | None:
    """The mean over all tokens but those of each reply's first chunk."""
    sampled = model.sampled
    if model.latest.engine == "sglang" and sampled.totals["timed_tokens"]:
        # The first chunk of a reply that is not streamed has many tokens, so SGLang's own count is the right one.
        return sampled.ratio("decode_total_s", "timed_tokens")
    later_tokens = model.mean(model.total("output_tokens") - model.total("finished"))
    decode_s = model.mean(model.total("decode_total_s"))
    return decode_s / later_tokens if decode_s > 0 and later_tokens > 0 else None


def idle_share(model: ModelHistory) -> float:
    """From the gauge of running requests. SGLang's is often stale, so there it is from the mean number in flight."""
    reply_s = model.sampled.ratio("e2e_total_s", "e2e_count") if model.latest.engine == "sglang" else None
    idle = seen = 0.0
    for replica in model.replicas:
        scraped = np.isfinite(replica.running) & model.covered
        # With Poisson arrivals, the chance that none is in flight is e to the minus that mean.
        shares = np.exp(-replica.rate("finished") * reply_s) if reply_s else replica.running == 0
        idle += np.where(replica.rates["output_tokens"] == 0, 1.0, shares)[scraped].sum()
        seen += scraped.sum()
    return float(idle / max(seen, 1))


def metered_power_w(model: ModelHistory) -> Values | None:
    """Of all replicas in each step. Where one's GPUs were not scraped, it drew what the others did at its load."""
    loads, watts = _power_against_load(model)
    if not loads.size:
        return None
    parts = np.array_split(np.argsort(loads), min(LOAD_BINS, loads.size))
    curve = [loads[part].mean() for part in parts], [watts[part].mean() for part in parts]
    total = np.zeros(model.grid.count)
    for replica in model.replicas:
        likely_w = np.interp(model.load_of(replica), *curve) * replica.present
        total += np.where(np.isnan(replica.power_w), likely_w, replica.power_w)
    return total


def idle_power_w(model: ModelHistory) -> float | None:
    """What a replica drew in steps without any traffic, if there were such."""
    loads, watts = _power_against_load(model)
    return float(np.median(watts[loads == 0])) if np.count_nonzero(loads == 0) >= 3 else None


def _power_against_load(model: ModelHistory) -> tuple[Values, Values]:
    """Each step of each replica that is on today's hardware."""
    pairs = [
        np.array([model.load_of(replica), replica.power_w])[
            :, model.covered & np.isfinite(replica.running + replica.power_w)
        ]
        for replica in model.replicas
        if hardware_of(replica) == hardware_of(model.latest)
    ]
    loads, watts = np.hstack(pairs)
    return loads, watts
