"""An event loop that an error in any callback ends, as Ctrl-C does."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    errors: list[BaseException] = []

    def stop(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if error and not isinstance(error, OSError):  # a socket's error also reaches its protocol
            errors.append(error)
            for task in asyncio.all_tasks(loop):
                task.cancel()

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.get_loop().set_exception_handler(stop)
        try:
            return runner.run(work)
        except asyncio.CancelledError:
            if errors:
                raise errors[0] from None
            raise
