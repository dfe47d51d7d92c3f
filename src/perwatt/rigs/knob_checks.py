"""Which knobs and values a local rig refuses, before anything is started."""

from collections.abc import Sequence
from typing import Any

from perwatt.engines.command import command_of
from perwatt.engines.knob_checks import check_engine_knob
from perwatt.knobs.families import family_of, is_client_priority, is_pace
from perwatt.records.errors import InputError
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import DEFAULT
from perwatt.records.study import Study
from perwatt.rigs import pacing
from perwatt.rigs.fleet import Fleet
from perwatt.rigs.gpus import Gpus
from perwatt.rigs.ray.span import SpanGpus
from perwatt.router.config import backend_url
from perwatt.router.config import check_knob as check_router_knob


def check_knob(
    knob: str, values: Sequence[Any], study: Study, facts: RigFacts, gpus: Gpus | SpanGpus, fleet: Fleet
) -> None:
    """Raise InputError for a knob, or a value of it, that can't be set on this engine and these GPUs."""
    command = command_of(study.engine)
    acts_on = family_of(knob).acts_on
    if acts_on == "gpus":
        gpus.check(knob, values)
    elif acts_on == "router":
        check_router_knob(knob, values)
        if refusal := router_refusal(study.engine.url):
            raise InputError(f"{knob}: the router can't stand before this server. {refusal}")
        command = command
        if knob == "router.priority-below" and command and command.priorities != (spec := command.spec).priorities:
            raise InputError(
                f"{knob} sends {spec.name}'s usual sign, which this command reverses. "
                f"Remove --{spec.reverse_priority_flag}."
            )
    elif acts_on == "engine" and command:
        check_engine_knob(command, knob, study.knobs)
        widths = [value for value in values if knob == "layout.tensor-parallel" and value != DEFAULT]
        if max(widths, default=0) > (count := len(gpus.local)) > 0:
            raise InputError(f"{knob}={max(widths)} needs as many GPUs, and the engine may use {count}.")
    elif acts_on == "engine":
        raise InputError(f"{knob} needs a restart. Give the engine's command after `--` in place of --url.")
    elif is_pace(knob) and facts.pace_obstacle:
        raise InputError(f"{knob}: {facts.pace_obstacle}")
    elif is_pace(knob) and not command:
        pacing.check_running(knob, fleet.front)
    elif is_client_priority(knob) and not facts.priorities:
        if kind := facts.engine:
            raise InputError(f"{knob}: {kind} has no request priority. Try router.policy=length.")
        raise InputError(f"{knob}: engines differ in the sign of a priority. Name this one with --kind.")


def router_refusal(url: str | None) -> str | None:
    """Why the router can't forward to this URL. It accepts fewer forms of URL than the load client does."""
    try:
        if url:
            backend_url(url)
    except InputError as error:
        return str(error)
    return None
