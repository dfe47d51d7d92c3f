"""One server as the job sees it: whether it is up, what it serves, and what its gauges say."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

from perwatt.client.http import as_object
from perwatt.engines.llama_cpp import LLAMA_CPP
from perwatt.engines.metrics import parse_metrics
from perwatt.feed.concurrency import ConcurrencySearch
from perwatt.feed.sender import NO_REPLY, Sender
from perwatt.records.engine import EngineSample
from perwatt.records.errors import InputError, did_you_mean

CHECK_UP_S, CHECK_DOWN_S, CHECK_GAP_S = 10.0, 0.5, 0.1
PATIENCE_S = 10.0
SILENCES = 6  # checks in a row, with no reply to any request either, before a server counts as hung
SCRAPE_S, RAMP_SCRAPE_S = 0.5, 0.03
KEPT_SAMPLES = 1200


class Replica:
    def __init__(self, index: int, url: str, pace: ConcurrencySearch) -> None:
        self.index, self.url, self.pace = index, url, pace
        self.fault: str | None = "it has not answered yet"
        self.ever_answered = False
        self.model: str | None = None  # the first that it lists
        self.ok = self.replies = 0
        self.failures = self.refusals = 0  # in a row
        self.paused_until_s = self.next_trial_s = 0.0
        self.steady_limit, self.mean_in_flight = pace.limit, 0.0  # up to the drain
        self.samples: defaultdict[str, deque[EngineSample]] = defaultdict(lambda: deque(maxlen=KEPT_SAMPLES))
        self.check_now = asyncio.Event()

    async def keep_checking(
        self, sender: Sender, model: str | None, report: Callable[["Replica", str | None, bool], None]
    ) -> None:
        """`report` gets what is wrong with it, and whether it hangs."""
        silences = 0
        while True:
            self.check_now.clear()
            replies = self.replies
            try:
                fault, silences = await self._check(sender, model), 0
                report(self, fault, False)
            except TimeoutError:
                silences = silences + 1 if replies == self.replies else 0
                if silences >= SILENCES:
                    report(self, "it does not answer", True)
            await asyncio.sleep(CHECK_GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_DOWN_S if self.fault else CHECK_UP_S):
                    await self.check_now.wait()

    async def _check(self, sender: Sender, model: str | None) -> str | None:
        for path in ("/health", "/v1/models"):
            status, body = await sender.get(self.index, path, PATIENCE_S)
            if status <= NO_REPLY:
                return body.decode()
            self.ever_answered = True
            if status >= 500 and status != 501:
                return f"{path} gives {status}"
        if status == 401:
            raise InputError(f"{self.url} needs an API key, or refuses this one (HTTP 401). Set OPENAI_API_KEY.")
        listed = as_object(body).get("data")
        entries = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
        names = [str(entry["id"]) for entry in entries if "id" in entry]
        # llama.cpp answers to any name.
        if model and names and model not in names and entries[0].get("owned_by") != LLAMA_CPP.owned_by:
            raise InputError(f'{self.url} does not serve "{model}". {did_you_mean(model, names[:20])}')
        self.model = names[0] if names else None
        return None

    async def keep_scraping(self, sender: Sender, origin: float, wake: Callable[[], None]) -> None:
        grew_s, misses = time.monotonic(), 0
        while True:
            if self.fault:
                await asyncio.sleep(RAMP_SCRAPE_S)
                grew_s, misses = time.monotonic(), 0
                continue
            began_s, limit = time.monotonic(), self.pace.limit
            misses = 0 if await self._scrape(sender, origin) else min(misses + 1, 6)
            wake()
            now_s = time.monotonic()
            grew_s = now_s if self.pace.limit > limit else grew_s
            # A scrape costs the engine's front end some milliseconds, so haste is only for the ramp.
            ramping = now_s - grew_s < 1 and not misses
            await asyncio.sleep(min(max(RAMP_SCRAPE_S, now_s - began_s), SCRAPE_S) if ramping else SCRAPE_S * 2**misses)

    async def _scrape(self, sender: Sender, origin: float) -> bool:
        try:
            status, body = await sender.get(self.index, "/metrics", PATIENCE_S)
        except TimeoutError:
            return False
        ranks = parse_metrics(body.decode(errors="replace"), time.monotonic() - origin) if status == 200 else {}
        for rank, sample in ranks.items():
            self.samples[rank].append(sample)
        gauges = [(s.running, s.waiting) for s in ranks.values() if s.running is not None and s.waiting is not None]
        if gauges:  # the rank with the shortest queue is the one that could run dry
            self.pace.saw(sum(running for running, _ in gauges), len(gauges) * min(waiting for _, waiting in gauges))
        return bool(gauges)
