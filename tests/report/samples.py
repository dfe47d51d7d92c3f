"""Small results with round figures."""

from perwatt.records.bench_result import BenchResult
from perwatt.records.finding import Finding
from perwatt.records.summary import ClassSummary, Energy, GpuSummary, RequestCounts, Spread, Summary
from perwatt.records.tune_result import Gain, Interaction, KnobVerdict, Trial, TuneResult

HOSTILE = "[bold red]x[/] :smile: \x1b[2J</script><script>document.title='taken'</script><img src=x onerror=alert(1)>"


def spread(p95):
    return Spread(mean=p95 / 2, p50=p95 / 2, p95=p95, p99=p95 * 2, max=p95 * 3)


def class_figures(ttft_p95=0.4, tokens_per_s=100.0):
    return {
        "requests": RequestCounts(sent=60, ok=60, failed=0),
        "prompt_tokens": 12_000,
        "output_tokens": round(60 * tokens_per_s),
        "token_source": "usage",
        "duration_s": 60.0,
        "output_tokens_per_s": tokens_per_s,
        "ttft_s": spread(ttft_p95),
        "tpot_s": spread(0.02),
        "e2e_s": spread(3.0),
    }


def figures(joules_per_token=2.0, ttft_p95=0.4, classes=("chat", "docs")):
    metered = joules_per_token is not None
    watts = 100 * (joules_per_token or 0)
    energy = Energy(
        joules=60 * watts,
        joules_per_output_token=joules_per_token,
        mean_power_w=watts,
        idle_power_w=None,
        source="nvml",
    )
    gpu = GpuSummary(uuid="GPU-1", host="h", name="A10", utilization_pct=None, mean_power_w=watts, sm_clock_mhz=1695.0)
    return class_figures(ttft_p95) | {
        "energy": energy if metered else None,
        "gpus": [gpu] if metered else [],
        "classes": {name: ClassSummary(**class_figures(ttft_p95, 100 / len(classes))) for name in classes},
    }


def bench(joules_per_token=2.0, classes=("chat", "docs"), **changes):
    fields = {"simulated": False, "goal": "energy", "findings": []}
    return BenchResult(**figures(joules_per_token, classes=classes) | fields | changes)


def trial(settings, joules_per_token=2.0, ttft_p95=0.4, **changes):
    summary = Summary(**figures(joules_per_token, ttft_p95))
    return Trial(**{"settings": settings, "status": "ok", "reason": None, "summary": summary} | changes)


def tune(text="It looped.", **changes):
    baseline, best = trial({}), trial({"gpu.power-limit": 120, "client.chat.priority": "high"}, 1.5, 0.1)
    broken = trial({"engine.kv-cache-dtype": "fp8"}, status="bad-output", reason=text, summary=None)
    alone = {"gpu.power-limit": -0.1, "client.chat.priority": None}
    fields = {
        "simulated": False,
        "verdict": "improved",
        "reason": "The recipe won.",
        "goal": "energy",
        "gain": Gain(estimate=0.25, low=0.2, high=0.3),
        "findings": [Finding(code="power-capped", severity="problem", evidence=text, advice="Raise it.")],
        "baseline": baseline,
        "best": best,
        "trials": [baseline, best, broken],
        "interactions": [Interaction(knobs=list(alone), alone=alone, together=0.25, text="Both: 25% better.")],
        "contract": {"chat": {"priority": -1}},
        "knobs": [KnobVerdict(knob="gpu.power-limit", kept=True, text="Kept.", classes={"chat": {"ttft_p95": -0.1}})],
        "spent_s": 600.0,
    }
    return TuneResult(**fields | changes)
