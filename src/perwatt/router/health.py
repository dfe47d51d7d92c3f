"""A replica, and the checks that say whether it is up. feed uses them too."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from perwatt.engines.spec import EngineSpec
from perwatt.net.connection import Pool
from perwatt.net.http import WholeCall, address_of, is_server_error
from perwatt.net.url import parse_url


@dataclass(frozen=True, slots=True)
class Schedule:
    gap_s: float  # the least time between checks: a burst of failures asks for one, not for one each
    up_s: float  # the further wait while all is well
    down_s: float
    silences: int  # unanswered checks in a row before a replica counts as hung: a busy one can miss one


class Backend(Pool):
    def __init__(self, url: str, index: int, key: str = "") -> None:
        # The URL is already the server's root, so a path that ends in /v1 must not be shortened again.
        root = parsed.parts.path if (parsed := parse_url(url)) else ""
        self.address = address = replace(address_of(url, key), root=root)
        super().__init__(address.host, address.port, secure=address.secure)
        self.url, self.index = url, index
        self.fault: str | None = None
        self.replies = 0  # while they come, a check that times out is no sign of a hang
        self.engine: EngineSpec | None = None  # once it has answered; vLLM if it does not say
        self.check_now = asyncio.Event()

    @property
    def priorities(self) -> Mapping[str, int]:
        return self.engine.priorities if self.engine else {}

    async def keep_checking(
        self, check: Callable[[], Awaitable[str | None]], report: Callable[[str | None, bool], None], schedule: Schedule
    ) -> None:
        """`check` gives what is wrong, or raises TimeoutError. `report` gets that, and whether the replica hangs."""
        silences = 0
        while True:
            self.check_now.clear()
            replies = self.replies
            try:
                fault, silences = await check(), 0
                report(fault, False)
            except TimeoutError:
                silences = silences + 1 if replies == self.replies else 0
                if silences >= schedule.silences:
                    report("it does not answer", True)
            await asyncio.sleep(schedule.gap_s)
            with suppress(TimeoutError):  # not wait_for, which can swallow a cancellation in Python 3.11
                async with asyncio.timeout(schedule.down_s if self.fault else schedule.up_s):
                    await self.check_now.wait()


def fault_in(reply: WholeCall, path: str) -> str | None:
    """A server that lacks the path, or wants a key for it, has at least shown that it is up."""
    return reply.fault or (f"{path} gives {reply.status}" if is_server_error(reply.status) else None)
