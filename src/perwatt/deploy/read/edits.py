"""The fewest edits that make a file start another command. Each is read back before it is believed."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.read.definition import CannotChange, Definition, Written
from perwatt.engines.command import Command
from perwatt.engines.drain import EXIT_S
from perwatt.engines.flags import Flag, same_flag
from perwatt.engines.spec import gpus_each
from perwatt.inputs.words import stands_alone, values_of, with_word, with_words_after, without_words
from perwatt.pace.file import NAME as PACE_FILE
from perwatt.records.errors import InputError

D = TypeVar("D", bound=Definition)

# They say which GPUs of the rig a trial had, which each format says in its own way.
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES")
_VLLM_DEFAULTS = {"enable-prefix-caching": True}  # The Helm chart must spell it out.


def rewritten(found: Definition, deployment: Deployment) -> Written:
    """The file that deploys it. Raises CannotChange."""
    old, new = found.command, deployment.replicas[0]
    if new != old or deployment.router is not None:
        found.check_changeable()
    chose_gpus = len(deployment.replicas) == 1  # Among several replicas, the GPUs are the layout's business.
    edited = changed_to(found, old, new, with_gpus=chose_gpus)
    if gpus_each(new.flags) != gpus_each(old.flags):
        edited = edited.reread(edited.with_gpu_count(gpus_each(new.flags)))
    edited = edited.reread(edited.as_before_elsewhere(found))
    parts = [Written(edited.text)]
    if PACE_FILE in deployment.files:
        parts.append(edited.with_pace_files())
    if deployment.drain_s:
        parts.append(edited.reread(parts[-1].text).with_grace_period(deployment.drain_s + EXIT_S))
    if deployment.new_count:
        parts.append(Written(edited.reread(parts[-1].text).with_replica_count(deployment.new_count)))
    if deployment.router is not None:
        parts.append(edited.reread(parts[-1].text).with_layout(deployment))
    files = {name: text for part in parts for name, text in part.files.items()}
    return Written(parts[-1].text, files, [step for part in parts for step in part.steps])


def changed_to(found: D, old: Command, new: Command, *, with_gpus: bool) -> D:
    added = [flag for flag in new.args if flag not in old.args]
    for flag in (flag for flag in old.args if flag not in new.args):
        successor = next((other for other in added if same_flag(other.name, flag.name)), None)
        added = [other for other in added if other is not successor]
        found = _with_flag(found, flag, successor)
    for flag in added:
        found = _with_flag(found, None, flag)
    before, after = old.variables, new.variables
    for name in before | after:
        if before.get(name) != after.get(name) and (with_gpus or name not in GPU_VARIABLES):
            found = found.reread(found.with_variable(name, after.get(name)))
            if found.command.variables.get(name) != after.get(name):
                raise CannotChange(f"{name} is set in a file or a script that outranks it")
    if _meaning(found.command.flags) != _meaning(new.flags):
        raise CannotChange("it did not read back as the command that was measured")
    return found


def _meaning(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in (_VLLM_DEFAULTS | flags).items() if name != "config"}


def _with_flag(found: D, old: Flag | None, new: Flag | None) -> D:
    flag = new or old
    assert flag
    name = flag.name.removeprefix("no-") if not flag.values else flag.name
    found = found.reread(found.with_own_words())
    others = [other for other in _values(found.command) if not same_flag(other[0], name)]
    for requoted in (False, True):
        for text in _edits(found.reread(found.with_any_text()) if requoted else found, name, old, new):
            with suppress(InputError):
                edited = found.reread(text)
                now = _values(edited.command)
                own = [other for other in now if same_flag(other[0], name)]
                done = own[-1:] == [(new.name, new.values)] if new else _is_gone(own, name)
                if done and [other for other in now if other not in own] == others:
                    return edited
    raise CannotChange(
        f"--{name} can't be {'written into' if new else 'taken out of'} it: a variable or another file sets it"
    )


def _values(command: Command) -> list[tuple[str, tuple[str, ...]]]:
    return [("", command.args[0].words), *((flag.name, flag.values) for flag in command.args[1:])]


def _is_gone(own: list[tuple[str, tuple[str, ...]]], name: str) -> bool:
    return not own or (name in _VLLM_DEFAULTS and own == [(name, ())])


def _edits(found: Definition, name: str, old: Flag | None, new: Flag | None) -> Iterator[str]:
    """The best first: in place, by the format's own key, then at the end, where a flag outranks an earlier one."""
    words, file = found.words, found.text
    at = _position(values_of(words), old.words) if old else None
    if old and at is not None and all(stands_alone(words, i) for i in range(at, at + len(old.words))):
        if not new:
            yield without_words(file, words, at, at + len(old.words))
        elif len(old.words) == 1 and len(new.words) <= 2:
            head, equals, _ = old.words[0].partition("=")
            yield with_word(file, words[at], f"{head}={new.words[-1]}" if equals else new.words[-1])
        elif len(old.words) == len(new.words) == 2:
            yield with_word(file, words[at + 1], new.words[1])
    value = None if not new else " ".join(new.values) if new.values else not new.name.startswith("no-")
    if keyed := found.with_flag_key(name, value):
        yield keyed
    if new and new.name:
        joined = [flag for flag in found.command.args[1:] if flag.values]
        with_equals = len(new.words) == 2 and joined and all(len(flag.words) == 1 for flag in joined)
        added = ["=".join(new.words)] if with_equals else new.words
        if words and words[-1].run is not None:
            yield with_words_after(file, words, len(words) - 1, added)
        else:
            # The last flags may come from a branch or another file. The edit must still read back as this value.
            ends = [
                i for i in range(len(words) - 1) if words[i].run is not None and words[i + 1].value.startswith("--")
            ]
            yield from (with_words_after(file, words, at, added) for at in ends[-1:])
            yield found.with_arguments(added)


def _position(words: list[str], wanted: tuple[str, ...]) -> int | None:
    return next((i for i in reversed(range(len(words))) if tuple(words[i : i + len(wanted)]) == wanted), None)
