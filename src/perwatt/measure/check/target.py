"""What a check runs: the stored settings that apply to its target, and the same requests as were stored."""

import shlex
from typing import Any

from perwatt.engines.command import command_of
from perwatt.engines.defaults import changed_flags, is_default
from perwatt.engines.pacing import is_paced
from perwatt.host.secrets import without_secrets
from perwatt.knobs.families import CLIENT, ENGINE, ENV, GPU, PACE, REPLICAS, TENSOR_PARALLEL
from perwatt.records.errors import InputError
from perwatt.records.listener import Listener
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import format_settings, format_value, without
from perwatt.records.study import Study
from perwatt.results.migrate import equal_but_for_secrets
from perwatt.results.moved import equal_after_move
from perwatt.results.read import Saved
from perwatt.results.study_folder import file_digest, stored_identity


def settings_to_apply(saved: Saved, study: Study, *, file_given: bool = False) -> dict[str, Any]:
    """The stored ones, but for those that the target is taken to have already."""
    settings = dict(saved.settings)
    if study.engine.url and saved.study and not equal_but_for_secrets(saved.study.engine.url, study.engine.url):
        return CLIENT.part(settings)
    # A deployment file is what gets deployed, so settings that were laid over it would hide a change to it.
    if study.engine.file and (file_given or _file_changed(saved, study)):
        settings = without(settings, *ENGINE.part(settings), *ENV.part(settings), *PACE.part(settings), TENSOR_PARALLEL)
        settings = without(settings, REPLICAS) if study.engine.replicas else settings
    if not (gpus := GPU.part(settings)) or study.gpu_control is False:
        return without(settings, *gpus)
    if saved.result.simulated and not study.engine.simulate and not study.gpu_control:
        raise InputError(
            f"{format_settings(gpus)} was only ever simulated. Add --gpu-control to set these real GPUs so, or "
            "--no-gpu-control to leave them as they are."
        )
    return settings


def _file_changed(saved: Saved, study: Study) -> bool:
    if not saved.study:
        return True
    then, now = saved.study.engine, without_secrets(study).engine
    return not equal_after_move(list(then.command), list(now.command), then.file, now.file)


def settings_notes(saved: Saved, study: Study, facts: RigFacts) -> list[str]:
    """Where what ran differs from the stored recipe, or from the target as it was written."""
    notes, left = [], without(saved.settings, *study.settings)
    if study.engine.file:
        lacking = {knob: value for knob, value in left.items() if _file_lacks(knob, value, study, facts)}
        left = GPU.part(left)
        if lacking:
            notes.append(f"The deployment file was checked as it is written, without {format_settings(lacking)}.")
    if left:
        notes.append(f"{format_settings(left)} was not applied: the target is taken to run with it already.")
    for flag, value in changed_flags(study.settings, facts).items() if study.engine.command else ():
        if flag in facts.flags and (own := format_value(facts.flags[flag])) != format_value(value):
            notes.append(f"The stored --{flag} {format_value(value)} replaced the command's own {own}.")
    return notes


def _file_lacks(knob: str, value: Any, study: Study, facts: RigFacts) -> bool:
    command = command_of(study.engine)
    if PACE.owns(knob):
        return not (command and is_paced(command))
    if ENV.owns(knob):
        return not command or command.with_settings({knob: value}).variables != command.variables
    return not GPU.owns(knob) and not is_default(knob, value, facts)


def check_same_requests(saved: Saved, study: Study) -> None:
    """Other requests than the stored ones would be compared with the stored figures."""
    stored = stored_identity(saved.folder)
    for name, request_class in study.workload.items():
        for key, path in (("trace", request_class.trace), ("prompts", request_class.prompts)):
            if (digest := stored.get(f"workload.{name}.{key}")) and file_digest(path) != digest:
                raise InputError(
                    f"{path} has changed since {saved.folder} was measured, so its requests can't be compared with the "
                    f"stored ones. Give the original with --{key}, or measure a new result."
                )


def say_if_no_longer_simulated(saved: Saved, study: Study, listener: Listener) -> None:
    """A new target replaces the stored one whole, and the simulator with it."""
    if saved.result.simulated and study.engine.command and not study.engine.simulate:
        if saved.study and (count := saved.study.engine.replicas or 1) > 1:
            raise InputError(
                f"The stored result simulated {count} replicas, and a real check would give all their load to one. "
                "Add --simulate, or check a result that was measured on one real replica."
            )
        listener.say("The stored result is simulated, but this starts a real engine. Add --simulate to start none.")


def show_stored_command(study: Study, listener: Listener) -> None:
    """The folder may come from elsewhere, and its command may be anything."""
    if study.engine.command and not study.engine.simulate:
        listener.say(f"Starting the stored command: {shlex.join(without_secrets(study).engine.command)}")
