"""The API server's one core can't keep up with the engine."""

from collections.abc import Iterator

from perwatt.analysis.gpu_state import BUSY_PCT
from perwatt.analysis.series import rate
from perwatt.doctor.commands import WATCH
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.records.finding import Finding, Outcome, RuledOut, Undecided

FULL_CORE, FULL_GPU_PCT = 0.85, 90


def frontend_share(evidence: Evidence) -> float | None:
    """Of one core, in the busiest API server process."""
    shares = [process.cpu_share for process in evidence.processes if process.role == "frontend"]
    shares += [share for replica in evidence.engines if (share := rate(replica.samples, "frontend_cpu_s")) is not None]
    return max(shares, default=None)


def _has_rust_frontend(evidence: Evidence) -> bool:
    """It uses as many cores as it needs, and ignores `--api-server-count`."""
    running = any(process.name.startswith("vllm-rs") for process in evidence.processes)
    return running or evidence.launch.is_on("VLLM_USE_RUST_FRONTEND")


def frontend_bound(evidence: Evidence) -> Iterator[Outcome]:
    engine, share, utilization = evidence.engine, frontend_share(evidence), evidence.working_utilization_pct
    if (engine and engine.is_idle) or _has_rust_frontend(evidence):
        return
    if share is None:
        if utilization and utilization < BUSY_PCT and (engine or evidence.launch.engine) and not evidence.own_load:
            yield Undecided(code="frontend-bound", missing="The API server's CPU was not watched.", command=WATCH)
        return
    if share < FULL_CORE:
        yield RuledOut(code="frontend-bound", evidence=f"The API server used {share:.0%} of a core.")
        return
    servers = evidence.launch.number("api-server-count") or evidence.launch.data_parallel
    # Tiny batches keep a GPU busy too, so utilisation clears the API server only while requests get past it.
    inside = sum(engine.busy_mean(gauge) or 0 for gauge in ("running", "waiting")) if engine else 0
    offered = evidence.in_flight or 0
    held_up = 0 < inside < offered / 2
    engine_is_the_limit = (engine is not None and engine.is_queueing) or (
        (utilization or 0) >= FULL_GPU_PCT and not held_up
    )
    yield Finding(
        code="frontend-bound",
        severity="note" if engine_is_the_limit else "problem",
        confidence="likely",
        evidence=f"An API server process used {share:.0%} of a core, and Python gives it about one."
        + (f" The engine had {engine.load_text()}." if engine else "")
        + (f" The client had {offered:,.0f} open, so most wait in the API server." if held_up else "")
        + (f" The GPUs were {utilization:.0f}% busy." if utilization else ""),
        advice="Add `--tokenizer-worker-num 4`, or run more replicas."
        if evidence.launch.engine == "sglang"
        else f"Start more of them with `--api-server-count {2 * servers:.0f}`, and give them free cores. "
        "Replies that are not streamed, or `--stream-interval 8`, also cost less.",
    )


RULES = [Rule(frontend_bound, ("frontend-bound",), "server")]
