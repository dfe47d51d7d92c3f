"""A sentence that qualifies a result. Programs go by its code and importance, never by its words."""

from collections.abc import Iterable
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

# A warning changes how far a result can be trusted, or what deploying it does. Advice says how to get more out of the
# next run. Both always show. A detail shows with --verbose and in the HTML report.
Importance = Literal["warning", "advice", "detail"]
Result = TypeVar("Result", bound=Struct)


class Note(Struct, frozen=True):
    code: str
    importance: Importance
    text: str


def texts(notes: Iterable[Note]) -> list[str]:
    return [note.text for note in notes]


def with_notes(result: Result, notes: Iterable[Note | None]) -> Result:
    """A bench, tune or sweep result with each of these notes once: whole in `note_details`, and as text in `notes`."""
    unique = list(dict.fromkeys(filter(None, notes)))
    return replace(result, notes=texts(unique), note_details=unique)
