"""How a real rig puts a pace in force, and notices one that did nothing."""

from collections.abc import Mapping
from contextlib import suppress

from perwatt.analysis.pace_checks import pace_ignored
from perwatt.analysis.summary import summarize
from perwatt.client.metrics import scrape
from perwatt.client.server import Server
from perwatt.engines.command import Command
from perwatt.engines.known import spec_of
from perwatt.engines.pacing import is_paced, unsupported_engine
from perwatt.hardware.models import find_model
from perwatt.knobs.families import PACE_TPOT
from perwatt.knobs.pace import as_requests, pace_s, server_pace_s
from perwatt.records.errors import InputError
from perwatt.records.load import RequestClass
from perwatt.records.note import Note
from perwatt.records.run import Run
from perwatt.records.settings import Settings

NO_EFFECT = Note(
    "pace-idle",
    "warning",
    "The pace had no effect: tokens came well ahead of it. Either the server was too busy to rest, or requests without "
    'a pace kept it running, or it refused to pace. Look for "perwatt pace" in its log.',
)


def has_experts(command: Command | None) -> bool:
    """It matters only with data parallelism, so only then is the model looked up. The engine checks again."""
    if command and command.model and "data-parallel-size" in command.flags:
        with suppress(InputError):
            return bool(find_model(command.model).experts)
    return False


def check_running(knob: str, server: Server) -> None:
    if (spec := spec_of(server.kind)).pacing is None:
        raise InputError(f"{knob}: {unsupported_engine(spec)}")
    samples = scrape(server.url, server.api_key).values()
    if code := next((sample.pace_obstacle for sample in samples if sample.pace_obstacle), None):
        raise InputError(f"{knob}: this server has turned pacing off, for the reason `{code}`. See its log.")
    if all(sample.pace_s is None for sample in samples):
        raise InputError(
            f"{knob}: this server does not pace. Start it with `perwatt pace 0 -- vllm serve ...`, or give its command "
            "after `--` in place of --url."
        )


def in_force(
    settings: Settings, command: Command | None, classes: Mapping[str, RequestClass], *, live: bool
) -> Settings:
    """The settings that the server and the clients get. See `live_pace` in the rigs' protocol."""
    if command is None:
        return as_requests(settings, classes)
    # A command that is paced already may ignore what requests ask for, and its own pace is the baseline.
    if not live or is_paced(command):
        return settings
    return {**as_requests(settings, classes), PACE_TPOT: "0ms"}


def notes_on_pace(run: Run, settings: Settings) -> list[Note]:
    if server_pace_s(settings) is None:
        return []
    periods_s = {name: pace_s(settings, name, each) for name, each in run.load.classes.items()}
    return [NO_EFFECT] if any(periods_s.values()) and pace_ignored(summarize(run), periods_s) else []
