"""`recipe/README.md`: how to deploy a changed file, and what a pace changes besides the energy."""

from collections.abc import Sequence

from perwatt.deploy.deployment import Deployment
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
    lines = ["", "## Problems", "", *(f"- {problem}" for problem in problems)] if problems else []
    lines += ["", "## Steps", "", *(f"{n}. {step}" for n, step in enumerate(steps, 1))] if steps else []
    if deployment.pace_s is not None:
        lines += ["", "## What else pacing changes", "", *_pacing(deployment, before, after)]
    if not lines:
        return None
    caution = (
        ["", "This comes from a simulated study. Measure it before you deploy it."] if deployment.simulated else []
    )
    return "\n".join(["# Before you deploy", *caution, *lines]) + "\n"


def _pacing(deployment: Deployment, before: Summary | None, after: Summary | None) -> list[str]:
    figures = {
        "in flight": [_in_flight(summary) for summary in (before, after)],
        "utilisation": [_utilisation(summary) for summary in (before, after)],
        "longest": [
            seconds(summary.e2e_s.max) if summary and summary.e2e_s.max else None for summary in (before, after)
        ],
    }
    measured = {name: f" ({old} before, {new} paced)" if old and new else "" for name, (old, new) in figures.items()}
    return [
        f"- **More requests are in flight**{measured['in flight']}, and they hold more of the KV cache. An autoscaler "
        "that counts them will add replicas that you don't need, and a gateway's limit on connections is reached "
        "sooner. Scale on waiting requests or on TTFT.",
        f"- **GPU utilisation falls**{measured['utilisation']}, and no longer shows how much room is left. Check "
        "alerts and autoscalers that read it.",
        f"- **The longest reply takes longer**{measured['longest']}. Raise the timeouts of clients, gateways and load "
        "balancers above it.",
        f"- **A stop lets the replies in flight finish**, at full speed and for up to {deployment.drain_s} s. The "
        "recipe sets that, and the grace period in the files that it writes. Whatever else stops the server must wait "
        "as long.",
        "- **The server's own pace is for streamed requests.** Any request at full speed takes the saving away while "
        "it runs.",
        "",
        f"Pacing needs {needed_releases()}. The engine's log says `perwatt pace: on` when it works, and `off`, with "
        "the reason, where it serves at full speed. So does `perwatt_pace_enabled` on its /metrics.",
    ]


def _in_flight(summary: Summary | None) -> str | None:
    """The mean, by Little's law."""
    if not summary or not summary.e2e_s.mean or not summary.duration_s:
        return None
    served = summary.requests.ok + summary.requests.unfinished  # Slower replies leave more unfinished.
    return number(summary.e2e_s.mean * served / summary.duration_s)


def _utilisation(summary: Summary | None) -> str | None:
    known = [gpu.utilization_pct for gpu in summary.gpus if gpu.utilization_pct is not None] if summary else []
    return f"{sum(known) / len(known):.0f}%" if known else None
