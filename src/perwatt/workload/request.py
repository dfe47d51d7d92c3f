"""One request, as the client and the simulator both see it."""

from typing import Any

from msgspec import Struct

Blocks = tuple[tuple[str, int], ...]


class Prompt(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Real text from a file."""

    messages: list[dict[str, Any]]
    tokens: int  # an estimate: only a server knows
    output_tokens: int | None = None
    stops_itself: bool = False  # `output_tokens` is only a limit
    fields: dict[str, Any] = {}
    follow_ups: list[str] = []  # the user's later turns


class Request(Struct, kw_only=True, omit_defaults=True, gc=False):
    class_name: str
    prompt_tokens: int  # the whole prompt, template and earlier turns included
    output_tokens: int
    # The prompt from its start, as (name, tokens). Two prompts of one run are the same text for as long as their names
    # are the same. Whatever lies past the last block is the request's own.
    blocks: Blocks = ()
    prompt: Prompt | None = None
    lap: int = 0  # how often the class has been through its file; warm-up laps are negative
    turn: int = 0
    turns: int = 1
    # The source sets the rest.
    conversation: int = 0
    scheduled_s: float = 0.0
    measured: bool = True
    closed_loop: bool = False

    @property
    def reply_block(self) -> tuple[str, int]:
        """What the reply is called among the next turn's blocks."""
        return f"{self.blocks[-1][0]}/reply" if self.blocks else "reply", self.output_tokens
