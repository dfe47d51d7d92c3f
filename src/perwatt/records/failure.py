"""Why a request failed. Code decides by the kind and the status, and the text is only for people."""

from typing import Literal

from msgspec import Struct

FailureKind = Literal[
    "connect",  # No connection could be made.
    "closed",  # The connection ended before the reply did.
    "stalled",  # No token came within the stall limit.
    "timeout",  # The whole reply did not come in time.
    "http",  # The status was not 200.
    "server-error",  # The server reported an error inside a stream.
    "malformed",  # The reply broke the protocol.
    "no-tokens",
    "runaway",  # The reply ran far past max_tokens.
    "client-limit",  # perwatt itself ran out of open files or ports.
]


class Failure(Struct, frozen=True):
    kind: FailureKind
    status: int | None  # the HTTP status, where the kind is `http`
    text: str

    def __str__(self) -> str:
        return self.text

    @classmethod
    def http(cls, status: int, message: str) -> "Failure":
        return cls("http", status, f"HTTP {status}: {message}")
