"""The one answer to "can this server be paced?".

The engine asks it of its own configuration when it starts. perwatt asks it of a command and a model, for the
simulator, `tune` and `doctor`.
"""

import math
import re
from typing import NamedTuple

from perwatt.pace.rule import ADMISSION_SHARE, CROWDED_SHARE

# Older releases lack parts of the engine loop that pacing uses. There is no newest release: the self-check decides.
OLDEST_RELEASES = {"vLLM": (0, 26), "SGLang": (1, 0)}


class Setup(NamedTuple):
    """The facts about a server that decide. The defaults stand for "not known", and stop nothing."""

    engine: str  # a key of OLDEST_RELEASES
    version: str | None = None
    generates: bool = True  # False for an embedding, scoring or other pooling model
    diffusion: bool = False
    other_scheduler: str | None = None
    pipeline_stages: int = 1
    ranks_in_lockstep: bool = False  # data-parallel ranks that share experts or attention
    scheduler_on_each_gpu: bool = False  # SGLang's tensor parallelism
    connector: bool = False  # anything that moves the KV cache: offloading, disaggregation, LMCache
    remote_engines: bool = False
    hides_streaming: bool = False  # The server's pace is for streams only, and the front end does not say which are.
    native_front_end: bool = False  # Arrivals come by a way that a rest can't wait on.
    slots: float = math.inf
    admission_limit: float = math.inf  # for each engine


class Obstacle(NamedTuple):
    code: str  # the `reason` label of the metrics
    text: str  # a whole sentence


def obstacle(setup: Setup) -> Obstacle | None:
    """Why this server can't be paced, or None if it can. An old version comes last, so an upgrade would be enough."""
    oldest = OLDEST_RELEASES[setup.engine]
    release = tuple(map(int, re.findall(r"\d+", setup.version or "")[:2]))
    checks = [
        (not setup.generates, "pooling", "A pooling model decodes nothing, so there is nothing to pace."),
        (setup.diffusion, "diffusion", "A diffusion model does not make a token each step."),
        (
            bool(setup.other_scheduler),
            "other-scheduler",
            f"The engine runs the scheduler {setup.other_scheduler}, which pacing is not known to be safe with.",
        ),
        (setup.pipeline_stages > 1, "pipeline-parallel", "Pipeline parallelism keeps several steps in flight."),
        (
            setup.ranks_in_lockstep,
            "data-parallel",
            "These data-parallel ranks step together, so a rest on one would stall the others.",
        ),
        (
            setup.scheduler_on_each_gpu,
            "tensor-parallel",
            f"With tensor parallelism {setup.engine} runs a scheduler on each GPU, and only the first sees arrivals.",
        ),
        (setup.connector, "connector", "A KV connector or cache offloading moves data only while the engine steps."),
        (setup.remote_engines, "remote-engines", "The engines run on other nodes, which lack the pacing file."),
        (
            setup.hides_streaming,
            "rust-front-end",
            "The Rust front end does not tell the engine which requests are streamed. Pace all with --unstreamed.",
        ),
        (setup.native_front_end, "rust-front-end", "An arrival at the Rust server could not end a rest."),
        (
            CROWDED_SHARE * setup.slots <= 1,
            "batch-slots",
            f"A step holds at most {setup.slots:g} requests, so one paced request would leave no room for a burst.",
        ),
        (
            ADMISSION_SHARE * setup.admission_limit <= 1,
            "admission-limit",
            f"An engine accepts only {setup.admission_limit:g} requests at once, so a pace could get others refused.",
        ),
        (
            (0, 0) < release < oldest,  # A build from source calls itself 0.0 or has no number.
            "old-version",
            f"Pacing needs {setup.engine} {oldest[0]}.{oldest[1]} or later, and this is {setup.version}. "
            "An upgrade would allow a pace.",
        ),
    ]
    return next((Obstacle(code, text) for found, code, text in checks if found), None)


def needed_releases() -> str:
    return " or ".join(f"{engine} {major}.{minor}" for engine, (major, minor) in OLDEST_RELEASES.items()) + ", or later"
