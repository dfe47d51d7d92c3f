"""Requests carry a priority, and the engine takes no notice."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

from perwatt.doctor.commands import PROBE
from perwatt.doctor.evidence import Evidence, Launch, Request
from perwatt.doctor.rule import Rule
from perwatt.engines.setting_rules import heeds_priority
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided
from perwatt.records.units import format_seconds

# Requests that are already admitted keep their place under any policy, and vLLM plans two steps ahead.
ADMITTED_STEPS = 3
SAME_STEP_S = 0.005
QUEUED_S = 0.25  # a shorter wait may have been in the API server, which knows no priority
MOST_JUDGED = 200
SWITCHES = {"vllm": "--scheduling-policy priority", "sglang": "--enable-priority-scheduling"}


def schedules_by_priority(launch: Launch) -> bool | None:
    if launch.engine == "llama.cpp":
        return False
    if launch.flags is None or launch.engine is None or launch.has("config"):
        return None
    return heeds_priority(launch.flags)


def priority_ignored(evidence: Evidence) -> Iterator[Outcome]:
    launch, switched_on = evidence.launch, schedules_by_priority(evidence.launch)
    if len({request.urgency for request in evidence.requests}) < 2:
        if switched_on and evidence.requests:
            yield Finding(
                code="priority-ignored",
                severity="note",
                evidence="The engine schedules by priority, but all requests had the same, so it changed nothing.",
                advice="Have the urgent clients send `priority`: `perwatt bench --set client.CLASS.priority=high`.",
            )
        elif switched_on:
            yield Undecided(code="priority-ignored", missing="No request with a priority was seen.", command=PROBE)
        return
    overtook, held = queue_order(evidence.requests)
    # With several replicas, a request can pass others just by landing on another one.
    if overtook > len(held) and switched_on is not False:
        yield RuledOut(code="priority-ignored", evidence=f"Urgent requests overtook queued ones ({overtook} did).")
        return
    if not held and switched_on is not False:
        missing = "No queue formed that an urgent request could have jumped."
        yield Undecided(
            code="priority-ignored",
            missing=missing,
            command=PROBE if not evidence.probed else "perwatt bench STUDY.yaml",
        )
        return
    switch = SWITCHES.get(launch.engine or "vllm")
    seen = (
        f"An urgent request waited {format_seconds(max(held))} behind less urgent ones, and overtook none. "
        if held
        else ""
    )
    yield Finding(
        code="priority-ignored",
        # The probe's priority is ours. It matters only if the user's clients rely on it too.
        severity="note" if evidence.probed and not switched_on else "problem",
        confidence="certain" if switched_on is False else "likely",
        evidence=seen + "The server accepts `priority` without a word, and serves in order of arrival.",
        advice="Check that no proxy drops the field, and its direction: lower goes first on vLLM, higher on SGLang."
        if switched_on
        else f"If clients send a priority, start the engine with `{switch}`."
        if switch
        else "llama.cpp has no request priority. Give urgent traffic a server of its own: `llama-server --port 8081`.",
    )


def queue_order(requests: Sequence[Request]) -> tuple[int, list[float]]:
    """How many urgent requests overtook others, and the waits of those that stood in a queue and did not."""
    top = max(request.urgency for request in requests)
    urgent = [request for request in requests if request.urgency == top]
    others = sorted((r for r in requests if r.urgency < top), key=lambda request: request.sent_s)
    sent = [request.sent_s for request in others]
    longest_s = max((request.first_token_s - request.sent_s for request in others), default=0)
    overtook, held = 0, []
    for request in urgent[:: len(urgent) // MOST_JUDGED + 1]:
        earlier = others[bisect_left(sent, request.sent_s - longest_s) : bisect_right(sent, request.sent_s)]
        served = sorted(other.first_token_s for other in earlier if other.first_token_s > request.sent_s)
        wait_s = request.first_token_s - request.sent_s
        step_s = max(SAME_STEP_S, wait_s / 50)
        if sum(at_s > request.first_token_s + step_s for at_s in served) > 1:
            overtook += 1
        elif _steps(served, step_s) > ADMITTED_STEPS and wait_s >= QUEUED_S:
            held.append(wait_s)
    return overtook, held


def _steps(times: Sequence[float], step_s: float) -> int:
    steps, last_s = 0, float("-inf")
    for at_s in times:
        if at_s > last_s + step_s:
            steps, last_s = steps + 1, at_s
    return steps


RULES = [Rule(priority_ignored, ("priority-ignored",), "server")]
