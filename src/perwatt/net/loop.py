"""Running an event loop that stops on an error in any callback, as it does on Ctrl-C."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_running: set[asyncio.Task[Any]] = set()  # a loop holds its tasks only weakly


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    loop = uvloop.new_event_loop()
    if asyncio._get_running_loop() is None:
        return _run(work, loop)
    with ThreadPoolExecutor(1) as thread:  # a notebook runs a loop of its own, and a thread can have only one
        try:
            return thread.submit(_run, work, loop).result()
        finally:
            if not loop.is_closed():
                loop.call_soon_threadsafe(_cancel_tasks, loop)


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that lasts until the loop ends, and whose error ends the loop."""
    _running.add(task := asyncio.create_task(work))
    task.add_done_callback(_running.discard)
    task.add_done_callback(lambda _: task.cancelled() or task.result())
    return task


def _run(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    errors: list[BaseException] = []

    def stop(_: object, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if error and not (isinstance(error, OSError) and "transport" in context):  # its protocol handles those
            errors.append(error)
            _cancel_tasks(loop)

    loop.set_exception_handler(stop)
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        try:
            return runner.run(work)
        except asyncio.CancelledError:
            if errors:
                raise errors[0] from None
            raise


def _cancel_tasks(loop: asyncio.AbstractEventLoop) -> None:
    for task in asyncio.all_tasks(loop):
        task.cancel()
