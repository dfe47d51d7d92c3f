"""All that `bench` and the tuner ask of a rig."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from perwatt.records.fidelity import Continuation, TokenPrompt
from perwatt.records.load import Load
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import Progress, Run
from perwatt.records.settings import Settings

Say = Callable[[str], None]  # takes a line for the user


class Rig(Protocol):
    @property
    def facts(self) -> RigFacts:
        """Known before anything is started. `version` and `model` may be filled in by the first `apply`."""

    def check(self, knob: str, values: Sequence[Any]) -> None:
        """Raise InputError for a knob or a value that this rig can't set. It starts and changes nothing."""

    def apply(self, settings: Settings, *, fresh_start: bool = False, live_pace: bool = False) -> None:
        """Put exactly these settings in force, with a restart only where they need one or `fresh_start` asks.

        With `live_pace` the engine loads the pacing file and each request carries its pace, so a new pace needs no
        restart. Without it the engine is as it would be deployed: the user's own, or one with the pace in its command.
        Raises Crashed with the cause; the rig then still takes other settings.
        """

    def run(self, load: Load, watch: Callable[[Progress], bool] | None = None) -> Run:
        """Send the load under the settings in force, client knobs included. Raises Crashed if the engine dies.

        `watch` is called about once a second. When it returns True the run ends at once, marked `cut_short`.
        """

    def generate(self, conversations: Sequence[list[dict[str, Any]]], fields: dict[str, Any]) -> list[str]:
        """Greedy replies to these chat messages, with these request fields. Only where `facts.makes_text`."""

    def continuations(self, prompts: Sequence[TokenPrompt], tokens: Sequence[int]) -> list[Continuation] | None:
        """Greedy replies of at most so many tokens each, with their logprobs. None where the engine gives none."""

    def rest(self) -> None:
        """Stop the engine and put the GPUs back as they were found, until the next `apply`."""

    def now_s(self) -> float:
        """The clock that the budget is spent on: real time, or virtual time on a simulated rig."""

    def set_deadline(self, at_s: float | None) -> None:
        """Past this time on `now_s`, `apply` and `generate` give up with OutOfTime, and `run` is cut short."""

    def close(self) -> None:
        """End what was started and undo what was changed."""
