"""`--reload`: follow the router's file."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from perwatt.records.errors import InputError
from perwatt.router.config import RouterConfig
from perwatt.router.proxy import Proxy, log

EVERY_S = 0.25


async def follow(
    path: Path, load: Callable[[], RouterConfig], proxy: Proxy, apply: Callable[[RouterConfig], Awaitable[None]]
) -> None:
    """Reload only after the file is unchanged between two polls, so that a partial save is ignored."""
    seen = settled = None
    while True:
        await asyncio.sleep(EVERY_S)
        earlier, seen = seen, await asyncio.to_thread(_version, path)
        if seen != earlier or seen == settled:
            continue
        try:
            config = await asyncio.to_thread(load)
            if seen != await asyncio.to_thread(_version, path):
                continue
            if (config.host, config.port) != (proxy.config.host, proxy.config.port):
                raise InputError(f"{path}: a new host or port needs a restart.")
        except Exception as error:  # whatever an edit causes, the next one must still be followed
            log.info(f"{error} The earlier file stays in force.")
            proxy.metrics.reloads.labels("refused").inc()
        else:
            if config != proxy.config:
                await apply(config)
                log.info(f"Reloaded {path}: the policy {config.chosen_policy}, for {', '.join(config.backends)}")
                proxy.metrics.reloads.labels("applied").inc()
        settled = seen


def _version(path: Path) -> tuple[int, ...]:
    """Look the file up by path each time, because editors and Kubernetes replace it."""
    try:
        found = path.stat()
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
