"""The engine's command within a shell script or an `sh -c` block."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from msgspec import Struct
from msgspec.structs import replace

from perwatt.deploy.text.shell_syntax import ASSIGNMENT
from perwatt.deploy.text.shell_variables import ShellVariables
from perwatt.deploy.text.shell_walk import Started, Walk
from perwatt.engines.known import ENGINES
from perwatt.inputs.words import Text, Word, fixed_word, unplaced, values_of
from perwatt.records.errors import InputError

MOST_LEVELS = 3  # of scripts within scripts
_SHELLS = ("sh", "bash", "dash", "zsh")
# These name an engine without starting it.
_MENTIONING = re.compile(
    r"echo|printf|log\w*|info|warn\w*|die|error|pkill|pgrep|killall|pidof|ps|grep|which|command|type|ls|ln|cp|mv|rm|chmod"
    r"|install|cmake|make|ldd|cat|sed|tee|tail|find|systemctl|journalctl"
)
_BESIDE = re.compile(r"router|proxy|gateway|exporter|bench|operator|controller|webui")  # often carry an engine's name


class Launch(Struct, frozen=True):
    words: list[Word]  # the engine's program and its arguments
    env: dict[str, str] = {}  # what the script sets for it
    wrapper: tuple[str, ...] = ()  # runs a block's earlier commands, and then the words after it
    unset: frozenset[str] = frozenset()  # the variables that it uses and that have no value
    guesses: frozenset[str] = frozenset()  # those whose values are only likely
    certain: bool = True  # False in a branch that may not be taken
    nested: bool = False  # in any condition, loop or function
    start: int | None = None  # of its command in the script


def names_engine(text: str) -> bool:
    return any(re.search(spec.program, text) for spec in ENGINES.values())


def is_engine_image(image: str) -> bool:
    return any(re.search(spec.image, image) for spec in ENGINES.values()) and not _BESIDE.search(image)


def unseen_flags(program: str) -> InputError:
    return InputError(
        f"it runs `{program}`, where the engine's flags can't be seen. If that passes its arguments on to the engine, "
        "add --kind. Else give --from that script, or the engine's own command after `--`"
    )


def launch_in(words: Sequence[Word], known: Mapping[str, str]) -> Launch:
    """The words themselves, unless they give a shell a block to run. `known` is the shell's environment."""
    values = values_of(words)
    if not (flag := block_flag(values)):
        return Launch(list(words))
    script, variables = words[flag + 1], ShellVariables(known, words[flag + 3 :])
    found, needs_shell = list[Launch](), "-l" in values[flag]
    for started in Walk(variables, None if script.run is None else script.start).started_in(script.text):
        for launch in _launches(started, variables, MOST_LEVELS):
            # The block's earlier commands set a variable whose value we don't know.
            env = {name: value for name, value in launch.env.items() if not variables.missing_in(value)}
            wrapper = (*values[: flag + 1], f'{script.value[: started.start]}exec "$@"', "sh")
            is_wrapped = (needs_shell or env != launch.env) and not launch.nested
            found.append(replace(launch, env=env, wrapper=wrapper if is_wrapped else ()))
        needs_shell = True
    if not found:
        raise InputError(
            "its shell block does not start vLLM, SGLang or llama.cpp by name, so their flags can't be seen"
        )
    return min(found, key=lambda launch: (is_worker(values_of(launch.words)), not launch.certain))


def launches_in(script: Text, known: Mapping[str, str]) -> list[Launch]:
    """Each engine that a whole script may start."""
    variables, found = ShellVariables(known, []), []
    for started in Walk(variables, 0).started_in(script):
        for launch in _launches(started, variables, MOST_LEVELS):
            settled = {name: variables.settled(value) for name, value in launch.env.items()}
            env = {name: launch.env[name] if value is None else value for name, value in settled.items() if value != ""}
            found.append(replace(launch, env=env, unset=launch.unset | variables.missing_in(" ".join(env.values()))))
    return found


def script_position(values: Sequence[str]) -> int | None:
    """Of the script's path in `start.sh ...` or `bash start.sh ...`."""
    at = int(bool(values) and PurePath(values[0]).name in _SHELLS)
    return at if values[at:] and not names_engine(" ".join(values)) and re.search(r"/|\.sh$", values[at]) else None


def is_worker(words: Sequence[str]) -> bool:
    """It joins an engine on another node, and serves no requests itself."""
    return any("--headless" in word for word in words)


def block_flag(values: Sequence[str]) -> int:
    """The position of a shell's `-c`, or 0."""
    shell = next((i for i, value in enumerate(values) if PurePath(value).name in _SHELLS), None)
    later = range(len(values) if shell is None else shell + 1, len(values) - 1)
    return next((i for i in later if re.fullmatch(r"-[a-z]*c[a-z]*", values[i])), 0)


def _launches(started: Started, variables: ShellVariables, levels: int) -> Iterator[Launch]:
    words, env = started.words, dict(started.env)
    while words and ((assigned := ASSIGNMENT.match(words[0].value)) or words[0].value in ("exec", "nohup", "env")):
        env |= {assigned[1]: words[0].value[assigned.end() :]} if assigned else {}
        words = words[1:]
    values = values_of(words)
    if not words or _MENTIONING.fullmatch(values[0]) or {"--help", "--version"} & set(values):
        return
    quoted = [value for value in values if " " in value and names_engine(value)]
    if values[0] == "eval" or quoted:  # It hands a script to `bash -c`, tmux, ssh or the like.
        script = unplaced(" ".join(values[1:]) if values[0] == "eval" else quoted[0])
        launcher = [] if values[0] == "eval" else [fixed_word(value) for value in values[: values.index(quoted[0])]]
        for inner in Walk(variables, None).started_in(script) if levels else ():
            outer = replace(started, words=inner.words, env=env | inner.env, guesses=started.guesses | inner.guesses)
            for launch in _launches(outer, variables, levels - 1):
                yield replace(launch, words=[*launcher, *launch.words], nested=True, start=None)
    elif names_engine(" ".join(value for value in values if " " not in value)) or _runs_engine_image(values):
        unset = frozenset(variables.missing_in(" ".join(values)))
        yield Launch(words, env, (), unset, started.guesses - unset, started.certain, started.nested, started.start)


def _runs_engine_image(values: Sequence[str]) -> bool:
    """As in `docker run IMAGE --model M`, where the image's entry point is the engine."""
    runtime = any(PurePath(value).name in ("docker", "podman", "apptainer", "singularity") for value in values)
    return runtime and "run" in values and image_position(values) is not None


def image_position(values: Sequence[str]) -> int | None:
    """Of the engine's image among the words of a container's runtime, if arguments follow it."""
    options = ("--name", "-v", "--volume", "-e", "--env", "--env-file", "--network", "-B", "--bind", "--mount", "-w")
    for i in range(1, len(values) - 1):
        if is_engine_image(values[i]) and values[i - 1] not in options and not re.search("^-|=", values[i]):
            return i
    return None
