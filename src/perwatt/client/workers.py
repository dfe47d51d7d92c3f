"""A sender in a process of its own, for loads that one core can't read.

The driver keeps the one schedule and hands each request to a worker, so the window's rules hold across processes.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

import msgspec

from perwatt.client.compose import Plan
from perwatt.client.outcome import Outcome
from perwatt.client.sender import Glance, Remains, Sender
from perwatt.net.loop import run_to_end, spawn
from perwatt.net.worker import Channel, child, parent
from perwatt.records.errors import PerwattError
from perwatt.workload.request import Request

GLANCE_EVERY_S = 0.5
_KINDS: dict[str, Any] = {
    "plan": Plan,
    "window": tuple[float, float],
    "request": Request,
    "finish": None,
    "glance": Glance,
    "outcome": Outcome,
    "remains": Remains,
}
_DECODERS = {name: msgspec.msgpack.Decoder(kind) for name, kind in _KINDS.items()}


class Worker:
    """It stands in for a Sender."""

    def __init__(self, plan: Plan, report: Callable[[Outcome], None]) -> None:
        self.ready = asyncio.Event()
        self._glance = Glance()
        self._running = spawn(self._run(plan, report))

    def set_window(self, start_s: float, end_s: float) -> None:
        self._channel.put(("window", (start_s, end_s)))

    def send(self, request: Request) -> None:
        self._channel.put(("request", request))

    def glance(self) -> Glance:
        return self._glance

    async def finish(self) -> Remains:
        self._channel.put(("finish", None))
        return await self._running

    def close(self) -> None:
        self._running.cancel()

    async def _run(self, plan: Plan, report: Callable[[Outcome], None]) -> Remains:
        async with child(__name__) as self._channel:
            self._channel.put(("plan", plan))
            async for name, value in _named(self._channel):
                if name == "outcome":
                    report(value)
                elif name == "glance":
                    self._glance = value
                    self.ready.set()
                else:
                    return cast(Remains, value)
        raise PerwattError("A client process died, perhaps for want of memory. Try a smaller load.")


async def _named(channel: Channel) -> AsyncIterator[tuple[str, Any]]:
    async for name, value in channel.messages(tuple[str, msgspec.Raw]):
        yield name, _DECODERS[name].decode(value)


async def _serve() -> None:
    def glance() -> None:
        channel.put(("glance", sender.glance()))
        asyncio.get_running_loop().call_later(GLANCE_EVERY_S, glance)

    channel = await parent()
    async for name, value in _named(channel):
        if name == "plan":
            sender: Sender = Sender(value, lambda outcome: channel.put(("outcome", outcome)))
            glance()
        elif name == "request":
            sender.send(value)
        elif name == "window":
            sender.set_window(*value)
        else:
            channel.put(("remains", await sender.finish()))


if __name__ == "__main__":
    run_to_end(_serve())
