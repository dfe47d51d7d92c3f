"""Everything that perwatt knows about what earlier releases stored.

Each function takes stored data of any release and returns it in today's form. Data is migrated as it is loaded, and
the files are left as they are, so the rest of the source sees only today's form.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from perwatt.analysis.summary import summarize
from perwatt.host.files import read_json
from perwatt.host.secret_shapes import REDACTED
from perwatt.records.bench_result import BenchResult
from perwatt.records.errors import InputError
from perwatt.records.failure import FailureKind
from perwatt.records.note import Importance, Note
from perwatt.records.run import Run

# The first release kept no record of what it wrote to recipe/, and could write only these files.
UNRECORDED_RECIPE_FILES = ("serve.sh", "gpu.sh", "router.yaml", "contract.md")

# For a resumed study that has a long trace and no levels: the first release played only the start of a trace.
BEGUN_WITHOUT_LEVELS = Note(
    "begun-without-levels",
    "warning",
    "This study was begun before tune planned for whole traces. For the whole day, give --out a new folder.",
)

# Earlier releases stored a note as its text alone. These are their words, so the table never follows a rewording.
_OLD_NOTES: list[tuple[str, str, Importance]] = [
    (r"No goal was given, ", "default-goal", "detail"),
    (r"No goal was given and ", "no-energy-sensor", "warning"),
    (r"The simulated ", "profile-basis", "detail"),
    (r"Output quality was not", "output-unchecked", "detail"),
    (r"The trace's ", "trace-levels", "detail"),
    (r"Not tried, for lack", "not-tried", "detail"),
    (r"recipe/", "recipe-file", "warning"),
    (r"One replica is left", "redundancy-lost", "warning"),
    (r"On this (card|GPU) and model", "clock-model-unchecked", "warning"),
    (r"The --config file", "config-not-simulated", "warning"),
    (r".*so the joules may include work", "gpu-shared", "warning"),
    (r"No pace was tried", "not-paceable", "advice"),
    (r"The budget left", "named-values-untried", "advice"),
]

# Earlier releases stored a failed request's text alone. These are the ways in which that text began.
_OLD_FAILURES: list[tuple[tuple[str, ...], FailureKind]] = [
    (("can't connect",), "connect"),
    (("the connection was closed", "the stream was cut"), "closed"),
    (("stalled",), "stalled"),
    (("no whole reply",), "timeout"),
    (("error frame", "the server gave up"), "server-error"),
    (("the reply holds no tokens",), "no-tokens"),
    (("the reply runs on",), "runaway"),
    (("the client ran out of",), "client-limit"),
]


def result(document: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `result.json`, with its `kind` and its `note_details`."""
    added: dict[str, Any] = {"kind": "tune" if "verdict" in document else "bench"}
    if "note_details" not in document:
        offers = [offer.get("text") for offer in _list(document.get("offers")) if isinstance(offer, dict)]
        added["note_details"] = _notes(_list(document.get("notes")), offers)
    if isinstance(document.get("findings"), list):
        document = document | {"findings": list(map(_finding, document["findings"]))}
    return added | document


def _finding(stored: Any) -> Any:
    """Earlier releases marked a finding that the recipe had resolved only by this advice."""
    was_resolved = isinstance(stored, dict) and stored.get("advice") == "The recipe's runs no longer show it."
    return stored | {"resolved": True} if was_resolved else stored


def event(document: dict[str, Any]) -> dict[str, Any]:
    """The contents of one file of the journal."""
    if (warmup_s := document.get("paced_warmup_s")) is not None:
        document = document | {"paced": True, "timing": {"warmup_s": warmup_s, "duration_s": 0.0}}
    if isinstance(facts := document.get("facts"), dict):
        return document | {"facts": facts | {"notes": _notes(_list(facts.get("notes")))}}
    return document


def run(fields: dict[str, msgspec.Raw]) -> dict[str, Any]:
    """The top-level fields of a run's file. The bulky ones stay undecoded unless they need a change."""
    requests = bytes(fields.get("requests", b""))
    if b'"error"' in requests and b'"error_kind"' not in requests:
        typed = [_with_failure(each) for each in _list(msgspec.json.decode(requests))]
        fields = fields | {"requests": msgspec.Raw(msgspec.json.encode(typed))}
    return {**fields, "notes": _notes(_list(msgspec.json.decode(fields["notes"])))} if "notes" in fields else fields


def bench_run_file(folder: Path, bench: BenchResult, read: Callable[[Path, str], Run | None]) -> str | None:
    """An older bench does not name its run. Where `--rate auto` left several, the TTFT tells which one it reports."""
    names = sorted((f"runs/{path.name}" for path in (folder / "runs").glob("*.json.gz")), reverse=True)
    if len(names) == 1:
        return names[0]
    return next((name for name in names if (run := read(folder, name)) and summarize(run).ttft_s == bench.ttft_s), None)


def bench_settings(study_file: Path) -> dict[str, Any]:
    """The first release kept a bench's settings in `result.json` only, and not in `study.json`."""
    with suppress(InputError):
        if study_file.name == "study.json":
            return dict(read_json(study_file.with_name("result.json"), dict[str, Any]).get("settings") or {})
    return {}


def equal_but_for_secrets(stored: Any, now: Any) -> bool:
    """Releases differ in what they redact, so a redacted part of either side matches any text of the other."""
    if isinstance(stored, list) and isinstance(now, list):
        return len(stored) == len(now) and all(map(equal_but_for_secrets, stored, now))
    if isinstance(stored, str) and isinstance(now, str) and REDACTED in stored + now:
        return _matches(stored, now) or _matches(now, stored)
    return bool(stored == now)


def _matches(redacted: str, text: str) -> bool:
    return bool(re.fullmatch(".*".join(map(re.escape, redacted.split(REDACTED))), text, re.S))


def _notes(stored: list[Any], offers: Collection[object] = ()) -> list[Any]:
    return [msgspec.to_builtins(_note(each, offers)) if isinstance(each, str) else each for each in stored]


def _note(text: str, offers: Collection[object]) -> Note:
    if text in offers:
        return Note("offer", "detail", text)
    known = (Note(code, importance, text) for start, code, importance in _OLD_NOTES if re.match(start, text))
    return next(known, Note("uncoded", "advice", text))


def _with_failure(request: Any) -> Any:
    if not isinstance(request, dict) or not isinstance(text := request.get("error"), str):
        return request
    if found := re.match(r"HTTP (\d{3})\b", text):
        return request | {"error_kind": "http", "http_status": int(found[1])}
    kind = next((kind for starts, kind in _OLD_FAILURES if text.startswith(starts)), "malformed")
    return request | {"error_kind": kind}


def _list(value: Any) -> list[Any]:
    """A damaged file is reported when it is converted, and not here."""
    return value if isinstance(value, list) else []
