"""What the router asks of a replica: whether it is up, and which engine it is."""

import asyncio
import re
from contextlib import suppress

from msgspec.structs import replace

from perwatt.engines.known import DEFAULT_ENGINE, ENGINES
from perwatt.host.secrets import environment_key
from perwatt.net.http import WholeCall, fetch
from perwatt.router.config import RouterConfig
from perwatt.router.health import Backend, Schedule, fault_in
from perwatt.router.proxy import Proxy, log

TIMEOUT_INTERVALS, LEAST_TIMEOUT_S = 2.5, 1.0
UNKNOWN_TIMEOUT_S = 2.5  # It may be SGLang, whose /health takes a second or two.
SILENCES = 3
# A key guards /v1/models but not /metrics, and each engine's series begin with the name that owns its models.
_OWNER_PATTERNS = {"/v1/models": r'"owned_by":\s*"({})"', "/metrics": r"(?m)^({}):"}


class Checks:
    def __init__(self, proxy: Proxy) -> None:
        self.tasks: dict[Backend, asyncio.Task[None]] = {}
        self._proxy = proxy

    async def apply(self, config: RouterConfig) -> None:
        """Put it in force. A new replica is checked before it gets a request, and one that is gone finishes its own."""
        proxy, old = self._proxy, self._proxy.config
        listed = [backend for backend in proxy.backends if backend.url in config.backends]
        for url in config.backends:
            listed.append(proxy.backend_for(url, listed))
        listed = listed[-len(config.backends) :]
        anew = (config.engine, config.health_interval_s) != (old.engine, old.health_interval_s)
        for backend in [backend for backend in self.tasks if anew or backend not in listed]:
            self.tasks.pop(backend).cancel()
        checks = {backend: asyncio.Event() for backend in listed if backend not in self.tasks}
        for backend, checked in checks.items():
            self.tasks[backend] = asyncio.create_task(_keep_checking(proxy, config, backend, checked))
        for checked in checks.values():
            await checked.wait()
        proxy.configure(config, listed)


async def _keep_checking(proxy: Proxy, config: RouterConfig, backend: Backend, checked: asyncio.Event) -> None:
    """Runs until it is cancelled. `checked` is set after the first check."""
    interval_s, engine, identified = config.health_interval_s, config.engine, False
    if engine:
        backend.engine = ENGINES[engine]

    async def check() -> str | None:
        nonlocal identified
        path = (backend.engine or DEFAULT_ENGINE).health_path
        least_s = LEAST_TIMEOUT_S if engine or identified else UNKNOWN_TIMEOUT_S
        try:
            fault = fault_in(await _get(proxy, backend, path, least_s=least_s), path)
        except TimeoutError:
            if checked.is_set():
                raise
            return "it does not answer"
        if not (fault or identified or engine):
            await _identify(proxy, backend, has_rules=bool(config.rules))
        identified = not fault
        return fault

    def report(fault: str | None, hangs: bool) -> None:
        proxy.set_health(backend, fault)
        if hangs:
            proxy.rescue_from(backend)
        checked.set()

    await backend.keep_checking(check, report, Schedule(0.1 * interval_s, 0.9 * interval_s, 0.9 * interval_s, SILENCES))


async def _get(proxy: Proxy, backend: Backend, path: str, key: str = "", least_s: float = LEAST_TIMEOUT_S) -> WholeCall:
    """On a new connection: a kept one says nothing about whether the port still takes them."""
    headers = backend.address.headers | {"Via": proxy.via.decode()}
    if key and key.isprintable():
        headers["Authorization"] = f"Bearer {key}"
    timeout_s = max(least_s, TIMEOUT_INTERVALS * proxy.config.health_interval_s)
    return await fetch(replace(backend.address, headers=headers), path, timeout_s=timeout_s)


async def _identify(proxy: Proxy, backend: Backend, *, has_rules: bool) -> None:
    by_owner = {spec.owned_by: spec for spec in ENGINES.values()}
    key = environment_key() if has_rules else ""
    spec = None
    for path, pattern in _OWNER_PATTERNS.items():
        with suppress(TimeoutError):
            text = (await _get(proxy, backend, path, key)).body.decode(errors="replace")
            if found := re.search(pattern.format("|".join(by_owner)), text):
                spec = by_owner[found[1]]
                break
    backend.engine = spec or DEFAULT_ENGINE
    if not has_rules:
        return
    if spec is None:
        usual = DEFAULT_ENGINE.name
        log.info(f"{backend.url} does not say which engine it is. Priority gets {usual}'s sign; --engine changes that.")
    elif not spec.priorities:
        log.info(f"{backend.url} is {spec.kind}, which has no priority. It orders only the router's own queue.")
    else:
        needs = spec.priority_switch
        log.info(f"{backend.url} is {spec.kind}: high is {spec.priorities['high']}. It is ignored without {needs}.")
