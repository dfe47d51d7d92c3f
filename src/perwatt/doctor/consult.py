"""From what the user gave to the machines' evidence."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from perwatt.doctor.evidence import Evidence, Launch
from perwatt.doctor.files import Reading, read_paths
from perwatt.doctor.launch import launch_of, launch_of_text
from perwatt.hardware.gpus import find_gpus
from perwatt.hardware.models import find_model
from perwatt.net.http import address_of
from perwatt.records.errors import InputError
from perwatt.records.units import format_seconds

if TYPE_CHECKING:
    from perwatt.doctor.live import Gpus

LONGEST_WATCH_S = 3600


class Question(Struct, frozen=True, kw_only=True):
    paths: list[Path] = []
    urls: list[str] = []
    dcgm: list[str] = []
    gpus: list[str] = []
    duration_s: float = 10.0
    probe: bool = False
    command: str | None = None
    file: str | None = None  # FILE[:NAME], a deployment file that has the command
    model: str | None = None
    card: str | None = None
    tokens_per_s: float | None = None
    concurrency: float | None = None
    link_gbps: float | None = None

    def __post_init__(self) -> None:
        _check(self)

    @property
    def is_live(self) -> bool:
        has_evidence = self.paths or self.card or self.file or self.command is not None
        return bool(self.urls or self.dcgm or self.gpus) or not has_evidence


def gather(question: Question, say: Callable[[str], None], gpus: "Gpus | None" = None) -> Reading:
    """`gpus` are those of a Ray cluster."""
    launch = _launch(question)
    # With nothing else to go by, every engine of a file that has several is checked.
    reading = read_paths([Path(question.file)] if question.file and not launch else question.paths)
    live = question.is_live or gpus
    if not (live or reading.machines or launch) and (question.paths or not question.card):
        raise InputError("\n".join([*reading.unreadable, "None of the files could be used."]))
    for problem in reading.unreadable:
        say(problem)
    if live:
        from perwatt.doctor.live import NearGpus, watch

        gpus = gpus or NearGpus(question.urls, question.gpus, question.dcgm)
        say(f"Watching for {format_seconds(question.duration_s)}{', then probing' if question.probe else ''}.")
        seen, notes = watch(question.urls, question.duration_s, gpus, probing=question.probe)
        reading.machines.append(replace(seen, machine="live" if reading.machines else ""))
        reading.notes += notes
    reading.machines = [
        replace(
            machine,
            launch=machine.launch.updated(launch) if launch else machine.launch,
            model=question.model or machine.model,
            profile=question.card or machine.profile,
            tokens_per_s=question.tokens_per_s or machine.tokens_per_s,
            in_flight=question.concurrency or machine.in_flight,
            link_gbps=question.link_gbps or machine.link_gbps,
        )
        for machine in reading.machines or [Evidence()]
    ]
    return reading


def _launch(question: Question) -> Launch | None:
    if not question.file:
        return None if question.command is None else launch_of_text(question.command, "--command", here=True)
    if question.command is not None:
        raise InputError("--from and --command both give the engine's command. Keep one.")
    from perwatt.deploy.read.find import SeveralEngines, definition_at

    try:
        found = definition_at(question.file)
    except SeveralEngines:
        if question.paths or question.is_live or not Path(question.file).is_file():
            raise
        return None
    return launch_of(found.line, here=False, secrets=found.secrets)


def _check(question: Question) -> None:
    """Before any watching, so that a slip costs no time."""
    figures = {
        "tokens-per-s": question.tokens_per_s,
        "concurrency": question.concurrency,
        "link-gbps": question.link_gbps,
    }
    for flag, value in figures.items():
        if value is not None and not 0.001 <= value <= 1e9:
            raise InputError(f"--{flag} must be a number from 0.001 to 1,000,000,000, not {value:g}.")
    if not 0 < question.duration_s <= LONGEST_WATCH_S:
        raise InputError(
            "--duration must be above 0, and at most 1h. For longer, log with nvidia-smi and give the file."
        )
    if question.probe and len(question.urls) != 1:
        raise InputError("--probe sends requests, so it needs exactly one server, named with --url.")
    for url in question.urls:
        address_of(url)
    if question.model:
        find_model(question.model)
    if question.card:
        find_gpus(question.card)
