"""The router's life: listen, check the replicas, follow its file, sweep the connections, and drain."""

import asyncio
import errno
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import uvloop

from perwatt.host.open_files import allow_many_open_files
from perwatt.host.signals import ENDING
from perwatt.records.errors import InputError
from perwatt.router.checks import Checks
from perwatt.router.config import RouterConfig
from perwatt.router.downstream import Downstream
from perwatt.router.proxy import Proxy, log
from perwatt.router.record import Recorder
from perwatt.router.reload import follow
from perwatt.router.routes import handle

BACKLOG = 8192  # a connection beyond it waits a second for its SYN to be sent again


Reload = tuple[Path, Callable[[], RouterConfig]]  # the file to follow, and how to read it with the flags over it


def serve(
    config: RouterConfig, on_ready: Callable[[str], None], record: Path | None = None, reload: Reload | None = None
) -> int:
    """Route until a signal comes, drain, and return that signal. A second one cuts the drain short."""

    async def run() -> int:
        caught: asyncio.Queue[int] = asyncio.Queue()
        hurry = asyncio.Event()
        for number in ENDING:
            if signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, caught.put_nowait, number)
        async with routing(config, hurry, record, reload) as url:
            on_ready(url)
            first = await caught.get()
            second = asyncio.create_task(caught.get())
            second.add_done_callback(lambda _: hurry.set())
        return first

    allow_many_open_files()
    return uvloop.run(run())


@asynccontextmanager
async def routing(
    config: RouterConfig, hurry: asyncio.Event, record: Path | None = None, reload: Reload | None = None
) -> AsyncIterator[str]:
    """The router's URL while it runs. Leaving the block drains it, until `hurry` is set."""
    proxy, loop = Proxy(config), asyncio.get_running_loop()
    proxy.recorder = Recorder(record, proxy.metrics.unrecorded.inc) if record else None
    checks, tasks = Checks(proxy), [loop.create_task(_keep_sweeping(proxy))]
    try:
        await checks.apply(config)
        server = await _listen(proxy)
        if reload:
            tasks.append(loop.create_task(follow(*reload, proxy, checks.apply)))
        try:
            host, port = server.sockets[0].getsockname()[:2]
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            server.close()
            await _drain(proxy, hurry)
    finally:
        tasks += checks.tasks.values()
        for task in tasks:
            task.cancel()
        for client in list(proxy.clients.open):
            client.transport.abort()
        for backend in proxy.backends:
            backend.close()
        await asyncio.wait(tasks)
        if proxy.recorder:
            proxy.recorder.close()


async def _listen(proxy: Proxy) -> asyncio.Server:
    host, port, loop = proxy.config.host, proxy.config.port, asyncio.get_running_loop()
    accept = partial(Downstream, proxy.clients, partial(handle, proxy))
    try:
        return await loop.create_server(accept, host or "127.0.0.1", port, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InputError(f"Port {port} of {host} is in use. Choose another with --port.") from None
        raise InputError(f"Can't listen on {host}, port {port}: {error}. Check --host and --port.") from None


async def _keep_sweeping(proxy: Proxy) -> None:
    while True:
        await asyncio.sleep(min(1.0, proxy.config.idle_timeout_s / 4, proxy.config.stall_timeout_s / 4))
        now_s = time.monotonic()
        for client in list(proxy.clients.open):
            client.sweep(now_s)
        for backend in proxy.backends:
            backend.sweep(now_s)


async def _drain(proxy: Proxy, hurry: asyncio.Event) -> None:
    proxy.clients.draining = True
    ends_s = time.monotonic() + proxy.config.drain_s
    if busy := sum(not client.idle for client in proxy.clients.open):
        log.info(f"Draining: {busy} still to answer. A second signal ends them at once.")
    while proxy.clients.open and not hurry.is_set() and time.monotonic() < ends_s:
        await asyncio.sleep(0.1)  # first, so that a request already on its way is not met by a closed connection
        for client in [client for client in proxy.clients.open if client.idle]:
            client.transport.close()
    if cut := sum(not client.idle for client in proxy.clients.open):
        log.info(f"The drain ended with {cut} unanswered.")
