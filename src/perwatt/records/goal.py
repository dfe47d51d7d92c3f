"""The one metric that a study tries to improve."""

from msgspec import Struct

from perwatt.records.metric import Metric
from perwatt.records.note import Note


class Goal(Struct, frozen=True):
    metric: Metric
    note: Note | None = None  # why this one was chosen, where the user named none
