"""The one table of knob families. No other file takes a knob's name apart."""

import re
from collections.abc import Collection
from functools import partial
from typing import Any, Literal

from msgspec import Struct

from perwatt.knobs.values import Check, duration, number, one_of, pace, pace_or_auto, switch
from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.settings import Settings, settings_key, without_defaults


class Family(Struct, frozen=True, eq=False):
    name: str
    # What a rig changes, and so the recipe's file: serve.sh, gpu.sh, router.yaml or contract.md.
    acts_on: Literal["engine", "gpus", "router", "requests"]
    knobs: dict[str, Check] = {}
    any_name: str | None = None  # for open-ended families: a pattern for knob names, with the name in group 1
    per_class: bool = False  # its knobs are FAMILY.CLASS.NAME
    may_change_text: bool = False

    def knob(self, name: str) -> str:
        return f"{self.name}.{name}"

    def owns(self, knob: str) -> bool:
        return family_of(knob) is self

    def part(self, settings: Settings) -> dict[str, Any]:
        """This family's settings that are not at `default`."""
        return {knob: value for knob, value in without_defaults(settings).items() if self.owns(knob)}

    def values(self, settings: Settings) -> dict[str, Any]:
        """Like `part`, but keyed by short names."""
        return {short_name(knob): value for knob, value in self.part(settings).items()}

    def checks(self, classes: Collection[str] = ()) -> dict[str, Check]:
        scopes = [f"{name}." for name in classes] if self.per_class else [""]
        return {self.knob(scope + name): check for scope in scopes for name, check in self.knobs.items()}


_policy = partial(one_of, ("least-load", "round-robin", "length", "affinity", "gather"))
_priority = partial(one_of, ("high", "low"))

ENGINE = Family("engine", "engine", any_name=r"-{0,2}([A-Za-z][\w.-]*)", may_change_text=True)
ENV = Family("env", "engine", any_name=r"([A-Za-z_][A-Za-z0-9_]*)", may_change_text=True)
LAYOUT = Family("layout", "engine", {"tensor-parallel": number, "replicas": number})
GPU = Family("gpu", "gpus", {"power-limit": partial(number, unit="W"), "clock": partial(number, unit="MHz")})
ROUTER = Family(
    "router", "router", {"policy": _policy, "window": duration, "max-in-flight": number, "priority-below": number}
)
CLIENT = Family("client", "requests", {"priority": _priority, "concurrency": number, "pace": pace}, per_class=True)
# A search sends the pace with each request. Only the deployed server has it in its command.
PACE = Family("pace", "requests", {"tpot": pace_or_auto, "unstreamed": switch})
FAMILIES = {family.name: family for family in (ENGINE, ENV, LAYOUT, GPU, ROUTER, CLIENT, PACE)}

POWER_LIMIT, CLOCK = GPU.knob("power-limit"), GPU.knob("clock")
PACE_TPOT, PACE_UNSTREAMED = PACE.knob("tpot"), PACE.knob("unstreamed")
IDLE_VARIABLE = "CUDA_DISABLE_PERF_BOOST"
IDLE_SWITCH = ENV.knob(IDLE_VARIABLE)
TENSOR_PARALLEL, REPLICAS = LAYOUT.knob("tensor-parallel"), LAYOUT.knob("replicas")


def family_of(knob: str) -> Family:
    if family := FAMILIES.get(name := knob.partition(".")[0]):
        return family
    raise InputError(f'There is no knob "{knob}". {did_you_mean(name, FAMILIES)}')


def short_name(knob: str) -> str:
    """`engine.max-num-seqs` becomes `max-num-seqs`."""
    return knob.partition(".")[2]


def by_class(settings: Settings, name: str) -> dict[str, Any]:
    """Each class's value of `client.CLASS.name`."""
    values = CLIENT.values(settings)
    return {knob.removesuffix(f".{name}"): value for knob, value in values.items() if knob.endswith(f".{name}")}


def is_client_priority(knob: str) -> bool:
    return CLIENT.owns(knob) and knob.endswith(".priority")


def moves_the_engine(knob: str) -> bool:
    """Whether the knob can change which GPUs the engine uses, or how many."""
    return bool(re.fullmatch(r"layout\..*|env\.CUDA_VISIBLE_DEVICES|engine\.(.*-parallel-size|[tdp]p(-size)?)", knob))


def is_pace(knob: str) -> bool:
    """Whether the knob's value is a time a token."""
    return knob == PACE_TPOT or (CLIENT.owns(knob) and knob.endswith(".pace"))


def needs_restart(knob: str) -> bool:
    return family_of(knob).acts_on == "engine"


def restart_part(settings: Settings) -> dict[str, Any]:
    return {knob: value for knob, value in without_defaults(settings).items() if needs_restart(knob)}


def restart_key(settings: Settings) -> str:
    """Settings with equal keys need no restart between them."""
    return settings_key(restart_part(settings))
