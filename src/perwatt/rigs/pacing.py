"""How a real rig puts a pace in force, and notices one that did nothing."""

from collections.abc import Iterable

from perwatt.analysis.pace_checks import pace_ignored
from perwatt.analysis.summary import summarize
from perwatt.client.metrics import scrape
from perwatt.client.server import Server
from perwatt.engines.command import Command
from perwatt.engines.known import spec_of
from perwatt.engines.pacing import is_paced, unsupported_engine, why_not_paceable
from perwatt.knobs.families import PACE_TPOT
from perwatt.knobs.pace import as_requests, pace_s, server_pace_s
from perwatt.records.errors import InputError
from perwatt.records.note import Note
from perwatt.records.run import Run
from perwatt.records.settings import Settings

NO_EFFECT = Note(
    "pace-idle",
    "warning",
    "The pace had no effect: tokens came well ahead of it. Either the server was too busy to rest, or requests without "
    'a pace kept it running, or it refused to pace. Look for "perwatt pace" in its log.',
)


def check_command(knob: str, command: Command) -> None:
    if reason := why_not_paceable(command):
        raise InputError(f"{knob}: {reason}")


def check_running(knob: str, server: Server) -> None:
    if (spec := spec_of(server.kind)).pacing is None:
        raise InputError(f"{knob}: {unsupported_engine(spec)}")
    if all(sample.pace_s is None for sample in scrape(server.url, server.api_key).values()):
        raise InputError(
            f"{knob}: this server does not pace. Start it with `perwatt pace 0 -- vllm serve ...`, or give its command "
            "after `--` in place of --url."
        )


def in_force(settings: Settings, command: Command | None, classes: Iterable[str], *, live: bool) -> Settings:
    """The settings that the server and the clients get. See `live_pace` in the rigs' protocol."""
    if command is None:
        return as_requests(settings, classes)
    # A command that is paced already may ignore what requests ask for, and its own pace is the baseline.
    if not live or is_paced(command) or why_not_paceable(command):
        return settings
    return {**as_requests(settings, classes), PACE_TPOT: "0ms"}


def notes_on_pace(run: Run, settings: Settings) -> list[Note]:
    if server_pace_s(settings) is None:
        return []
    periods_s = {name: pace_s(settings, name) for name in run.load.classes}
    return [NO_EFFECT] if any(periods_s.values()) and pace_ignored(summarize(run), periods_s) else []
