"""Health checks, and finding out which engine a replica is."""

import asyncio
import os
import re
from contextlib import suppress

import aiohttp

from perwatt.engines.known import ENGINES
from perwatt.engines.vllm import VLLM
from perwatt.router.proxy import Proxy, log
from perwatt.router.upstream import Backend

TIMEOUT_INTERVALS = 2.5
SILENCES = 3  # in a row before a replica counts as hung: a busy one can miss a check
MAX_READ_BYTES = 1 << 20


async def keep_checking(proxy: Proxy, backend: Backend, checked: asyncio.Event) -> None:
    """Runs until it is cancelled. `checked` is set after the first check."""
    interval_s, silences, identified = proxy.config.health_interval_s, 0, False
    if proxy.config.engine:
        backend.priorities = ENGINES[proxy.config.engine].priorities
    timeout = aiohttp.ClientTimeout(total=max(1.0, TIMEOUT_INTERVALS * interval_s))
    # A new connection for each check: a kept one says nothing about whether the port still takes them.
    connector, via = aiohttp.TCPConnector(force_close=True), {"Via": proxy.via.decode()}
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=via) as session:
        while True:
            backend.check_now.clear()
            try:
                fault, silences = await _fault(session, backend.url), 0
                if not (fault or identified or proxy.config.engine):
                    await _identify(session, backend, has_rules=bool(proxy.config.rules))
                identified = not fault
                proxy.set_health(backend, fault)
            except TimeoutError:
                silences += 1
                if silences >= SILENCES or not checked.is_set():
                    proxy.set_health(backend, "it does not answer /health")
                    proxy.rescue_from(backend)
            checked.set()
            await asyncio.sleep(interval_s / 10)  # a burst of failures asks for one check, not for one each
            with suppress(TimeoutError):
                async with asyncio.timeout(interval_s * 0.9):  # wait_for can swallow a cancellation in Python 3.11
                    await backend.check_now.wait()


async def _fault(session: aiohttp.ClientSession, url: str) -> str | None:
    """A server with no /health, or a key on it, has at least shown that it is up."""
    try:
        async with session.get(f"{url}/health", allow_redirects=False) as reply:
            return f"/health gives {reply.status}" if reply.status >= 500 else None
    except TimeoutError:
        raise
    except aiohttp.ClientError as error:
        return "nothing listens there" if isinstance(error.__cause__, ConnectionRefusedError) else str(error)


async def _identify(session: aiohttp.ClientSession, backend: Backend, *, has_rules: bool) -> None:
    by_owner = {spec.owned_by: spec for spec in ENGINES.values()}
    key = os.environ.get("OPENAI_API_KEY", "").strip() if has_rules else ""
    spec = None
    # A key guards /v1/models but not /metrics, and each engine's series begin with the name that owns its models.
    for path, pattern in [("/v1/models", r'"owned_by":\s*"({})"'), ("/metrics", r"(?m)^({}):")]:
        with suppress(aiohttp.ClientError, TimeoutError, ValueError):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            async with session.get(backend.url + path, headers=headers, allow_redirects=False) as reply:
                text = await _start_of(reply)
            if found := re.search(pattern.format("|".join(by_owner)), text):
                spec = by_owner[found[1]]
                break
    backend.priorities = (spec or VLLM).priorities
    if has_rules and spec is None:
        log.info(f"{backend.url} does not say which engine it is. Priority gets vLLM's sign; --engine changes that.")
    elif has_rules and spec and not spec.priorities:
        log.info(f"{backend.url} is {spec.kind}, which has no priority. It orders only the router's own queue.")
    elif has_rules and spec:
        needs = "--scheduling-policy priority" if spec is VLLM else "--enable-priority-scheduling"
        log.info(f"{backend.url} is {spec.kind}: high is {spec.priorities['high']}. It is ignored without {needs}.")


async def _start_of(reply: aiohttp.ClientResponse) -> str:
    try:
        data = await reply.content.readexactly(MAX_READ_BYTES)
    except asyncio.IncompleteReadError as short:
        data = short.partial
    return data.decode(errors="replace")
