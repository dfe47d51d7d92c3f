"""Series of replicas under a known load, so that every right figure follows from arithmetic."""

import numpy as np

from perwatt.audit.history import open_source, read_history
from perwatt.audit.selector import parse_matchers
from tests.audit.fleets import save_reply

START_S = 1_780_012_800  # a midnight in UTC
HOUR_S = 3600
H100 = "NVIDIA H100 80GB HBM3"
MODEL = "Qwen/Qwen3-8B"


def times(*spans_s, every_s=60):
    return np.concatenate([np.arange(first + 1, past, every_s, dtype=float) for first, past in spans_s])


def engine(labels, at_s, rate_per_s=1.0, *, prefix="vllm:", tpot_s=0.0066, model=MODEL, reset_s=None):
    """Requests of 500 and 100 tokens, at a rate that is one number or one for each scrape."""
    rates = np.broadcast_to(rate_per_s, at_s.shape)
    requests = np.cumsum(rates * np.diff(at_s, prepend=at_s[0]))
    if reset_s:
        requests = np.where(at_s < reset_s, requests, requests - requests[at_s < reset_s][-1])
    is_vllm = "vllm" in prefix
    series = {
        "num_requests_running" if is_vllm else "num_running_reqs": np.ceil(rates),
        "request_success_total" if is_vllm else "num_requests_total": requests,
        "prompt_tokens_total": 500 * requests,
        "generation_tokens_total": 100 * requests,
        "inter_token_latency_seconds_sum": 99 * tpot_s * requests,
    }
    return [(prefix + name, {"model_name": model, **labels}, at_s, values) for name, values in series.items()]


def gpu(uuid, labels, at_s, watts=270.0, *, metric="DCGM_FI_DEV_POWER_USAGE", name=H100):
    return [(metric, {"UUID": uuid, "modelName": name, **labels}, at_s, np.broadcast_to(watts, at_s.shape))]


def pod(name, at_s, rate_per_s=1.0, watts=270.0, **keywords):
    labels = {"namespace": "llm", "pod": name}
    return engine(labels, at_s, rate_per_s, **keywords) + gpu(f"GPU-{name}", labels, at_s, watts)


def saved(folder, series):
    return save_reply(folder / "reply.json", series, START_S)


def history(folder, series, match=""):
    return read_history(open_source([str(saved(folder, series))], None), parse_matchers(match))
