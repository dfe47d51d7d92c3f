"""One server as the job sees it: whether it is up, what it serves, and what its gauges say."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from perwatt.engines.known import spec_of_owner
from perwatt.engines.metrics import parse_metrics
from perwatt.feed.concurrency import ConcurrencySearch
from perwatt.net.http import NO_REPLY, WholeCall, as_object, fetch
from perwatt.records.engine import EngineSample
from perwatt.records.errors import InputError, did_you_mean
from perwatt.router.health import Backend, Schedule, fault_in

CHECK_UP_S, CHECK_DOWN_S, CHECK_GAP_S = 10.0, 0.5, 0.1
PATIENCE_S = 10.0
SILENCES = 6  # checks in a row, with no reply to any request either, before a server counts as hung
SCRAPE_S, RAMP_SCRAPE_S = 0.5, 0.03
RAMP_ENDS_S = 1.0  # after the limit last grew
MOST_DOUBLINGS = 6  # of the time between scrapes, where there are no gauges
KEPT_SAMPLES = 1200


class Replica(Backend):
    def __init__(self, url: str, index: int, key: str, search: ConcurrencySearch) -> None:
        super().__init__(url, index, key)
        self.search, self.fault = search, "it has not answered yet"
        self.ever_answered = False
        self.models: list[str] = []  # that it lists
        self.ok = 0
        self.failures = self.refusals = 0  # in a row
        self.paused_until_s = self.next_trial_s = 0.0
        self.steady_limit, self.mean_in_flight = search.limit, 0.0  # up to the drain
        self._health_path = "/health"
        self.samples: defaultdict[str, deque[EngineSample]] = defaultdict(lambda: deque(maxlen=KEPT_SAMPLES))

    async def keep_watching(self, model: str | None, report: Callable[["Replica", str | None, bool], None]) -> None:
        schedule = Schedule(CHECK_GAP_S, CHECK_UP_S, CHECK_DOWN_S, SILENCES)
        await self.keep_checking(partial(self._check, model), partial(report, self), schedule)

    async def _get(self, path: str) -> WholeCall:
        return await fetch(self.address, path, timeout_s=PATIENCE_S, pool=self)

    async def _check(self, model: str | None) -> str | None:
        for path in (self._health_path, "/v1/models"):
            reply = await self._get(path)
            self.ever_answered |= reply.status > NO_REPLY
            if fault := fault_in(reply, path):
                return fault
        if reply.status == 401:
            raise InputError(f"{self.url} needs an API key, or refuses this one (HTTP 401). Set OPENAI_API_KEY.")
        listed = as_object(bytes(reply.body)).get("data")
        entries = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
        names = [str(entry["id"]) for entry in entries if "id" in entry]
        spec = spec_of_owner(entries[0].get("owned_by")) if entries else None
        self._health_path = spec.health_path if spec else "/health"
        if model and names and model not in names and not (spec and spec.answers_to_any_model):
            raise InputError(f'{self.url} does not serve "{model}". {did_you_mean(model, names[:20])}')
        self.models = names
        return None

    async def keep_scraping(self, origin: float, wake: Callable[[], None]) -> None:
        grew_s, misses = time.monotonic(), 0
        while True:
            if self.fault:
                await asyncio.sleep(RAMP_SCRAPE_S)
                grew_s, misses = time.monotonic(), 0
                continue
            began_s, limit = time.monotonic(), self.search.limit
            misses = 0 if await self._scrape(origin) else min(misses + 1, MOST_DOUBLINGS)
            wake()
            now_s = time.monotonic()
            grew_s = now_s if self.search.limit > limit else grew_s
            # A scrape costs the API server some milliseconds, so scrape often only while the limit ramps up.
            ramping = now_s - grew_s < RAMP_ENDS_S and not misses
            await asyncio.sleep(min(max(RAMP_SCRAPE_S, now_s - began_s), SCRAPE_S) if ramping else SCRAPE_S * 2**misses)

    async def _scrape(self, origin: float) -> bool:
        try:
            reply = await self._get("/metrics")
        except TimeoutError:
            return False
        if reply.status != 200:
            return False
        ranks = parse_metrics(reply.body.decode(errors="replace"), time.monotonic() - origin)
        for rank, sample in ranks.items():
            self.samples[rank].append(sample)
        gauges = [(s.running, s.waiting) for s in ranks.values() if s.running is not None and s.waiting is not None]
        if gauges:  # the rank with the shortest queue is the one that could run dry
            self.search.saw(sum(running for running, _ in gauges), len(gauges) * min(waiting for _, waiting in gauges))
        return bool(gauges)
