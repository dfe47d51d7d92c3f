"""What else in a cluster's file bears on a recipe: an autoscaler, and the time that a start may take."""

import re
from typing import Any

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.read.safe_values import is_plain_prose
from perwatt.records.units import format_seconds

_RAISED_BY_A_PACE = re.compile(
    r"num_(?:requests_running|running_reqs)|cache_usage_perc|token_usage|e2e_request_latency"
)
_LOWERED_BY_A_PACE = re.compile(r"GPU_UTIL|POWER_USAGE")


def autoscaler_steps(name: str, settings: Any, deployment: Deployment) -> list[str]:
    """`settings` are those of the autoscaler called `name`."""
    steps, name = [], name if is_plain_prose(name) else "An autoscaler"
    if deployment.pace_s is not None:
        if metric := _RAISED_BY_A_PACE.search(str(settings)):
            steps.append(
                f"{name} scales on `{metric[0]}`, which a pace raises, so it would add replicas that you don't need. "
                "Before the rollout, scale on waiting requests instead, or raise its target."
            )
        elif metric := _LOWERED_BY_A_PACE.search(str(settings)):
            steps.append(
                f"{name} scales on `{metric[0]}`, which a pace lowers, so it would take away replicas that you need. "
                "Before the rollout, scale on waiting requests instead."
            )
    if deployment.new_count:
        steps.append(f"{name} will add replicas again unless its target allows the higher load that each now gets.")
    if (count := len(deployment.replicas)) > 1:
        steps.append(f"{name} decides the number of replicas. Multiply its minimum and its maximum by {count}.")
    return steps


def probe_steps(container: dict[str, Any], start_s: float) -> list[str]:
    """A changed flag can make the engine compile again, and a probe that gives up too soon then kills it in a loop."""
    key = next((key for key in ("startupProbe", "livenessProbe") if container.get(key)), None)
    if not key:
        return []
    defaults = {"initialDelaySeconds": 0, "periodSeconds": 10, "failureThreshold": 3}
    given = {name: str(container[key].get(name)) for name in defaults}
    delay_s, period_s, failures = (int(given[n]) if given[n].isdecimal() else usual for n, usual in defaults.items())
    if (allowed_s := delay_s + period_s * failures) >= 2 * start_s:
        return []
    return [
        f"The {key} allows a start {format_seconds(allowed_s)}, and one took about {format_seconds(round(start_s))} in "
        "this study. The first start with new flags can take longer, so allow at least twice that."
    ]
