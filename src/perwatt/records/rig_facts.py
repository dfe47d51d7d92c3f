"""All that the tuner, the catalogue and the doctor know of a rig."""

from typing import Any

from msgspec import Struct, field

from perwatt.records.gpu import Gpu
from perwatt.records.note import Note
from perwatt.records.secret import Secret
from perwatt.records.study import EngineKind


class RigFacts(Struct, frozen=True, kw_only=True):
    engine: EngineKind | None  # None for a server of another make
    version: str | None = None  # None where it can't be told without a start
    model: str | None = None
    command: tuple[str, ...] = ()  # the user's; empty for a server that was already running
    flags: dict[str, Any] = {}  # the command's, by long name without dashes: text, True for --x, False for --no-x
    secrets: tuple[Secret, ...] = ()  # to hide in the two above when they are stored
    context_tokens: int | None = None  # the longest request that the server takes, where it has said
    priorities: dict[str, int] = {}  # the engine's `high` and `low`; empty where it has no request priority
    pace_field: str = "vllm_xargs"  # the object in a request's body that carries its pace
    pace_obstacle: str | None = None  # why the engine can't be paced, as a sentence
    gpus: list[Gpu] = field(default_factory=list, name="cards")
    replicas: int = 1  # of the baseline; more only where a simulation runs all those of a deployment file
    measures_energy: bool = False
    permitted: tuple[str, ...] = ()  # patterns, such as `engine.*` and `gpu.power-limit`
    makes_text: bool = True
    simulated: bool = False
    profile_grade: str | None = None
    gain_errors: dict[str, float] = {}  # by family of knob: the factor by which a simulated effect may be off
    restart_s: float = 120.0  # a guess, for planning before the first start has been timed
    notes: list[Note] = []

    @property
    def on_gpu(self) -> bool:
        """A CPU build of an engine computes on the CPU, even on a machine whose GPUs are metered."""
        return bool(self.gpus) and not (self.version or "").endswith("+cpu")
