"""What to simulate for a model: its GPUs and its command, from the metrics and from what the user gave."""

import json
import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from perwatt.audit.history import ModelHistory
from perwatt.audit.measured import tpot_s
from perwatt.audit.question import Question
from perwatt.audit.twin import Twin
from perwatt.deploy.read.definition import Definition
from perwatt.engines.command import Command
from perwatt.engines.known import ENGINES, SIMULATED_ENGINE
from perwatt.engines.spec import gpus_each
from perwatt.hardware.gpus import find_gpus, find_profile, profile_names, profile_of
from perwatt.hardware.models import find_model, known_model
from perwatt.host.secrets import redactor
from perwatt.records.errors import Crashed, InputError
from perwatt.records.study import Target

# Where nothing names the GPU: these are tried, the commonest first, and another must fit clearly better.
GUESSED_GPUS = ("h100-sxm", "h200", "a100", "l40s", "b200", "a10", "l4")
BETTER_GUESS = 0.05
WIDTHS = (1, 2, 4, 8)


class NoTwin(Exception):
    """The simulator can't stand in for a model. The text says why, and what would help."""


@dataclass(frozen=True)
class Hardware:
    name: str | None
    gpus_each: int | None
    source: Literal["dcgm", "given", "guessed"] | None


def served_names(command: Command) -> list[str]:
    """The first is the one in the engine's metrics."""
    return [*str(command.flags.get("served-model-name", "")).split(), *filter(None, [command.model])]


def definition_of(model: ModelHistory, question: Question) -> Definition | None:
    """The engine that serves this name. Among several, the one whose workload the pods are named after."""
    serving = [found for found in question.definitions if model.service.model in served_names(found.command)]
    return max(serving, key=lambda found: model.latest.name.startswith(found.name.partition("/")[0]), default=None)


def own_command(found: Definition) -> tuple[str, ...]:
    """The engine and its arguments, without the container around them and without the file's secrets."""
    arguments = (word for flag in found.command.args for word in flag.words)
    return redactor(found.secrets).command([*found.command.spec.image_command, *arguments])


def hardware_of(model: ModelHistory, question: Question) -> Hardware:
    """What is known without the simulator."""
    if model.latest.gpus:
        return Hardware(model.latest.gpu_name or None, len(model.latest.gpus), "dcgm")
    found = definition_of(model, question)
    profile, count = find_gpus(question.simulate) if question.simulate else (None, 0)
    width = gpus_each(found.command.flags) if found else count if ":" in (question.simulate or "") else None
    return Hardware(profile.name if profile else None, width, "given" if profile else None)


def twin_of(model: ModelHistory, question: Question) -> tuple[Twin, Hardware]:
    """Raises NoTwin."""
    if model.demand.any() and model.mean_tokens("output_tokens") < 2:
        raise NoTwin(
            "it generates no text, as with embeddings or a prefill-only server, and the simulator models decoding."
        )
    known, found = hardware_of(model, question), definition_of(model, question)
    name = _shape_name(model, question, found)
    if known.source is None and model.demand.any() and not tpot_s(model):
        raise NoTwin("it shows neither its GPU nor its TPOT. Name the GPUs of a replica with --simulate GPU:COUNT.")
    twins, failure = [], ""
    for gpu in _profiles(known, question):
        try:
            twins.append(_narrowest_twin(model, gpu, known.gpus_each, name, found))
        except (Crashed, InputError) as error:
            failure = failure or str(error)
    if not twins:
        raise NoTwin(f"the simulator can't start it. {failure} Give its file with --from.")
    twin = twins[0] if len(twins) == 1 else _closest(model, twins)
    if known.source == "dcgm":
        return twin, known
    return twin, Hardware(twin.facts.gpus[0].name, len(twin.facts.gpus), known.source or "guessed")


def _shape_name(model: ModelHistory, question: Question, found: Definition | None) -> str:
    served = model.service.model
    if served in question.models:
        return question.models[served]
    if found and (written := found.command.model):
        if name := _known_spelling(written):
            return name
        with suppress(InputError):  # It may ask the Hub, as `tune` does. A name from the metrics is sent nowhere.
            find_model(written)
            return written
    if name := _known_spelling(served):
        return name
    if "" in question.models:
        return question.models[""]
    by_hand = shlex.join(["--model", f"{served}=MODEL"])
    if found:
        raise NoTwin(f"the simulator does not know {found.command.model}, which its file serves. Give {by_hand}.")
    if question.definitions:
        raise NoTwin(f"no engine of --from serves that name. Add its file, or give {by_hand}.")
    raise NoTwin(f"its name is no model that the simulator knows. Give its file with --from, or {by_hand}.")


def _known_spelling(name: str) -> str | None:
    """A model is often served from a folder, such as /cache/models--Qwen--Qwen3-8B/snapshots/1a2b."""
    parts = (part.removeprefix("models--").replace("--", "/") for part in reversed(name.split("/")))
    for spelling in (each.lstrip("-") for each in (name, *parts)):
        with suppress(InputError):
            if known_model(spelling):
                return spelling
    return None


def _profiles(known: Hardware, question: Question) -> Sequence[str]:
    profile = profile_of(known.name) if known.source == "dcgm" and known.name else None
    if profile:
        return [next(name for name in profile_names() if find_profile(name) is profile)]
    if question.simulate:
        return [question.simulate.rpartition(":")[0] or question.simulate]
    if known.source == "dcgm":
        raise NoTwin(f"the simulator has no profile of its GPU, {known.name}. Give one with --simulate FILE.")
    return GUESSED_GPUS


def _narrowest_twin(model: ModelHistory, gpu: str, gpus: int | None, name: str, found: Definition | None) -> Twin:
    if found and gpus_each(found.command.flags) == gpus:
        with suppress(InputError):  # What the simulator does not model in a command is left out below.
            return Twin(model, Target(simulate=f"{gpu}:{gpus}", command=found.line, kind=found.kind, model=name))
    ranks = len(model.latest.ranks)
    *narrower, widest = [gpus] if gpus else [ranks * width for width in WIDTHS]
    for count in narrower:
        with suppress(Crashed):
            return Twin(model, Target(simulate=f"{gpu}:{count}", command=_command(model, name, count)))
    return Twin(model, Target(simulate=f"{gpu}:{widest}", command=_command(model, name, widest)))


def _command(model: ModelHistory, name: str, gpus: int) -> tuple[str, ...]:
    """The engine's defaults, with what the metrics show of the real command."""
    ranks = math.gcd(len(model.latest.ranks), gpus)
    flags = {f"{kind}-parallel-size": str(n) for kind, n in (("tensor", gpus // ranks), ("data", ranks)) if n > 1}
    if model.latest.engine == "sglang":
        words = (f"--{flag}={value}" for flag, value in {"model-path": name, **flags}.items())
        return (*ENGINES["sglang"].image_command, *words, "--enable-metrics")
    flags = {"max-model-len": "auto", **flags}
    if model.latest.cache_dtype.startswith("fp8"):
        flags["kv-cache-dtype"] = "fp8"
    if drafts := model.sampled.draft_tokens:
        method = "mtp" if find_model(name).mtp_layers else "eagle3"
        flags["speculative-config"] = json.dumps({"method": method, "num_speculative_tokens": drafts})
    return (*SIMULATED_ENGINE.image_command, name, *(f"--{flag}={value}" for flag, value in flags.items()))


def _closest(model: ModelHistory, twins: Sequence[Twin]) -> Twin:
    """The one whose TPOT, at the load that the mean request met, is nearest the measured."""
    if not (measured_s := tpot_s(model)):
        return twins[0]
    loads = [model.load_of(replica) for replica in model.replicas]
    usual = float(sum((load**2).sum() for load in loads) / sum(load.sum() for load in loads))
    errors = [abs(math.log(max(twin.point({}, usual).tpot_s, 1e-6) / measured_s)) for twin in twins]
    return next(twin for twin, error in zip(twins, errors, strict=True) if error <= min(errors) + BETTER_GUESS)
