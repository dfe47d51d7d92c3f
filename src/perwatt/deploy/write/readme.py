"""`recipe/README.md`: how to deploy a changed file, and what a pace changes besides the energy."""

from collections.abc import Callable, Sequence

from perwatt.deploy.deployment import Deployment
from perwatt.engines.pacing import paces_all
from perwatt.pace.support import needed_releases
from perwatt.records.summary import Summary
from perwatt.wording.phrases import number, seconds


def readme(
    deployment: Deployment,
    steps: Sequence[str],
    before: Summary | None,
    after: Summary | None,
    problems: Sequence[str] = (),
) -> str | None:
    """None where `serve.sh` says it all."""
    steps = [*_draft_steps(deployment), *steps]
    lines = ["", "## Problems and warnings", "", *(f"- {problem}" for problem in problems)] if problems else []
    lines += ["", "## Steps", "", *(f"{n}. {step}" for n, step in enumerate(steps, 1))] if steps else []
    if deployment.pace_s is not None:
        lines += ["", "## What else pacing changes", "", *_pacing(deployment, before, after)]
    if not lines:
        return None
    caution = (
        ["", "This comes from a simulated study. Measure it before you deploy it."] if deployment.simulated else []
    )
    return "\n".join(["# Before you deploy", *caution, *lines]) + "\n"


def _draft_steps(deployment: Deployment) -> list[str]:
    config = deployment.changes.get("engine.speculative-config")
    if "engine.speculative-draft-model-path" in deployment.changes or (isinstance(config, dict) and "model" in config):
        return [
            "Make sure that the engine can load the recipe's draft head. It downloads a Hugging Face id as it starts, "
            "so a server that can't reach the Hub needs the head in its cache first."
        ]
    return []


def _pacing(deployment: Deployment, before: Summary | None, after: Summary | None) -> list[str]:
    in_flight = [_in_flight(summary) for summary in (before, after)]
    longest = [summary.e2e_s.max if summary else None for summary in (before, after)]
    utilisation = [_utilisation(summary) for summary in (before, after)]
    lines = []
    if _may_rise(*in_flight):
        lines.append(
            f"- **More requests are in flight**{_measured(number, *in_flight)}, and they hold more of the KV cache. "
            "An autoscaler that counts them will add replicas that you don't need, and a gateway's limit on "
            "connections is reached sooner. Scale on waiting requests or on TTFT."
        )
    lines.append(
        f"- **GPU utilisation falls**{_measured('{:.0f}%'.format, *utilisation)}, and no longer shows how much room "
        "is left. Check alerts and autoscalers that read it."
    )
    if _may_rise(*longest):
        lines.append(
            f"- **The longest reply takes longer**{_measured(seconds, *longest)}. Raise the timeouts of clients, "
            "gateways and load balancers above it."
        )
    paced = (
        "**Unstreamed requests and tool calls are paced too.**"
        if any(map(paces_all, deployment.replicas))
        else "**The server's own pace is for streamed requests.**"
    )
    return [
        *lines,
        f"- **A stop lets the replies in flight finish**, at full speed and for up to {deployment.drain_s} s. The "
        "recipe sets that, and the grace period in the files that it writes. Whatever else stops the server must wait "
        "as long.",
        f"- {paced} Any request at full speed takes the saving away while it runs.",
        "",
        f"Pacing needs {needed_releases()}. The engine's log says `perwatt pace: on` when it works, and `off`, with "
        "the reason, where it serves at full speed. So does `perwatt_pace_enabled` on its /metrics.",
    ]


def _may_rise(before: float | None, after: float | None) -> bool:
    """At flat latency the figure may fall, since the pace only takes back what the other changes gained."""
    return not (before and after) or after > before


def _measured(written: Callable[[float], str], before: float | None, after: float | None) -> str:
    return f" ({written(before)} before, {written(after)} paced)" if before and after else ""


def _in_flight(summary: Summary | None) -> float | None:
    """The mean, by Little's law."""
    if not summary or not summary.e2e_s.mean or not summary.duration_s:
        return None
    served = summary.requests.ok + summary.requests.unfinished  # Slower replies leave more unfinished.
    return summary.e2e_s.mean * served / summary.duration_s


def _utilisation(summary: Summary | None) -> float | None:
    known = [gpu.utilization_pct for gpu in summary.gpus if gpu.utilization_pct is not None] if summary else []
    return sum(known) / len(known) if known else None
