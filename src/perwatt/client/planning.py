"""What is settled before a run's first request, and what is said about it afterwards."""

import math
import os

from perwatt.client.calibrate import calibrate
from perwatt.client.compose import Plan
from perwatt.client.server import Server
from perwatt.records.load import DEFAULT_OUTPUT_TOKENS, Load
from perwatt.records.note import Note
from perwatt.workload.source import streams_of

CALIBRATION_TIMEOUT_S = 20.0
NOTABLE_SHARE = 0.05  # of the requests: fewer would not move a p95
# Either keeps a process at about half a core.
STREAMS_PER_PROCESS = 1024
TOKENS_PER_S_PER_PROCESS = 50_000


def plan_for(server: Server, load: Load, origin: float) -> Plan:
    timeout_s = min(load.stall_s or math.inf, CALIBRATION_TIMEOUT_S)
    found = {name: calibrate(server, kind, timeout_s) for name, kind in load.classes.items()}
    return Plan(
        server=server,
        load=load,
        dialects={name: dialect for name, (dialect, _) in found.items()},
        scales={name: scale for name, (_, scale) in found.items()},
        origin=origin,
    )


def processes_for(load: Load) -> int:
    """As many as the load needs, but at most half the cores: the engine may well share the machine."""
    needed = 0.0
    for kind in load.classes.values():
        if streams := streams_of(kind):
            needed += streams / STREAMS_PER_PROCESS
        elif isinstance(kind.rate, int | float):
            tokens = kind.output_tokens if isinstance(kind.output_tokens, int) else DEFAULT_OUTPUT_TOKENS
            needed += kind.rate * tokens / TOKENS_PER_S_PER_PROCESS
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return load.processes or max(min(math.ceil(needed), cores // 2), 1)


def notes_on(plan: Plan, ok: int, ended_early: int, ended_late: int) -> list[Note]:
    notes, classes = [], plan.load.classes
    if ok and any(not plan.scales[name].known and not kind.prompts for name, kind in classes.items()):
        notes.append(
            Note(
                "prompt-tokens-estimated",
                "advice",
                "There was no way to count a prompt's tokens, so each synthetic prompt has a word for a token.",
            )
        )
    if any(kind.text == "natural" for kind in classes.values()):
        if ended_early > ok / 2:
            text = (
                f"{ended_early:,} of {ok:,} replies ended before the workload's length, since natural text is not "
                "forced past its end. The figures count the tokens that came."
            )
            notes.append(Note("replies-end-early", "advice", text))
    elif ended_early > NOTABLE_SHARE * ok and all(kind.fields.get("ignore_eos", True) for kind in classes.values()):
        notes.append(
            Note(
                "replies-short",
                "warning",
                f"{ended_early:,} of {ok:,} replies were shorter than asked: the server does not heed ignore_eos, or "
                "its context ran out. The figures count the tokens that came.",
            )
        )
    if ended_late > NOTABLE_SHARE * ok:
        notes.append(
            Note(
                "requests-past-window",
                "detail",
                f"{ended_late:,} requests finished only after the window's end. Their latencies count, but of their "
                "tokens only those that came inside it.",
            )
        )
    return notes
