"""Evidence as one file to share. `perwatt doctor FILE` reads it back."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from perwatt.doctor.evidence import Evidence, Launch
from perwatt.host.files import write_file
from perwatt.host.secrets import without_secrets
from perwatt.records.errors import InputError

T = TypeVar("T")

MARK = "perwatt_evidence"
FORMAT = 1
OMITTED = "<omitted>"
MOST_READINGS = 100_000  # keeps the file small enough to share, and to read back


def check_destination(path: Path) -> None:
    """`--save *.txt` would otherwise write over the first capture."""
    with suppress(FileNotFoundError):
        try:
            with path.open("rb") as file:
                start = file.read(100)
        except (IsADirectoryError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"--save {path}: {error.strerror}.") from None
        if start and MARK.encode() not in start:
            raise InputError(f"--save {path}: that file holds something else. Choose another name.")


def save_evidence(path: Path, machines: Sequence[Evidence]) -> None:
    most = MOST_READINGS // max(1, sum(len(each.gpus) + len(each.engines) + 1 for each in machines))
    document = without_secrets({MARK: FORMAT, "machines": [_without_text(_thinned(each, most)) for each in machines]})
    write_file(path, msgspec.json.encode(document) + b"\n")


def load_evidence(document: dict[str, Any]) -> list[Evidence]:
    if document[MARK] != FORMAT:
        raise InputError("it was saved by a newer perwatt.")
    try:
        return msgspec.convert(document.get("machines"), list[Evidence])
    except msgspec.ValidationError as error:
        raise InputError(f"it is not whole saved evidence: {error}.") from None


def _thinned(machine: Evidence, most: int) -> Evidence:
    def thin(samples: list[T]) -> list[T]:
        return samples[:: len(samples) // most + 1]

    return replace(
        machine,
        gpus=[replace(gpu, samples=thin(gpu.samples)) for gpu in machine.gpus],
        engines=[replace(engine, samples=thin(engine.samples)) for engine in machine.engines],
        requests=machine.requests[:most],
    )


def _without_text(machine: Evidence) -> Evidence:
    """A flag may hold a template or a system prompt, and a server's error may quote a prompt."""
    others = {name: _without_prose(launch) for name, launch in machine.other_launches.items()}
    crashes = [replace(crash, cause=re.split(r"[:(\"']", crash.cause)[0]) for crash in machine.crashes]
    plain = {
        "requests-failed": "Requests failed. The result folder has the server's errors.",
        "bad-output": "Replies were garbage. The result folder has a sample.",
    }
    carried = [replace(finding, evidence=plain.get(finding.code, finding.evidence)) for finding in machine.carried]
    return replace(
        machine, launch=_without_prose(machine.launch), other_launches=others, crashes=crashes, carried=carried
    )


def _without_prose(launch: Launch) -> Launch:
    flags = launch.flags and {name: v if _is_setting(name, v) else OMITTED for name, v in launch.flags.items()}
    return replace(launch, flags=flags)


def _is_setting(name: str, value: Any) -> bool:
    if not isinstance(value, str):
        return True
    return not re.search(r"prompt$|template", name) and bool(re.fullmatch(r"[\w./:-]{0,100}", value))
