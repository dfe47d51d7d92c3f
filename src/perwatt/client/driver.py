"""One run: requests from the source go to senders on time, until the window ends."""

import asyncio
import contextlib
import gc
import math
from collections import Counter
from collections.abc import Callable, Sequence
from time import monotonic

from perwatt.client.compose import Plan
from perwatt.client.metrics import TIMEOUT_S, MetricsSampler
from perwatt.client.outcome import Ledger, Outcome
from perwatt.client.planning import notes_on, plan_for, processes_for
from perwatt.client.sender import Remains, Sender
from perwatt.client.server import Server
from perwatt.client.workers import Worker
from perwatt.net.loop import run_to_end
from perwatt.records.load import Load
from perwatt.records.run import Progress, Run
from perwatt.workload.request import Request
from perwatt.workload.source import RequestSource

Watch = Callable[[Progress], bool]

WATCH_EVERY_S = 1.0
SENDS_AT_ONCE = 32  # Open streams are read after this many sends, so that a burst does not skew their timing.
MAX_OVERTIME_S = 60.0
OVERTIME_SILENCE_S = 5.0
LAST_SCRAPE_S = 0.2  # how long to wait for the last scrape when a run was cut short
SHORT_SHARE = 0.9  # of the tokens asked for: a reply with fewer ended early


def run_load(
    server: Server,
    load: Load,
    *,
    origin: float | None = None,
    metrics_urls: Sequence[str] = (),
    watch: Watch | None = None,
) -> Run:
    """`origin` is the time.monotonic() that is 0 on the run's clock.

    `watch` is called about once a second, on another thread so that it delays no timing. True ends the run at once.
    """
    plan = plan_for(server, load, monotonic() if origin is None else origin)
    driver, sampler = _Driver(plan), MetricsSampler(metrics_urls, server.api_key, plan.origin)
    try:
        gc.freeze()  # a full collection of what the tuner has loaded would pause the streams for tens of milliseconds
        sampler.start()
        remains = run_to_end(driver.drive(watch))
    finally:
        sampler.stop()
        gc.unfreeze()
    for left in remains:
        for outcome in left.unfinished:
            outcome.record.asked_tokens = driver.asked_tokens(outcome)
            driver.ledger.add(outcome)
    driver.ledger.settle(None if driver.cut_short else server)
    records = sorted(driver.ledger.records, key=lambda record: record.scheduled_s)
    start_s, end_s = driver.window
    ended_late = sum(record.status == "ok" and (record.last_token_s or 0) > end_s for record in records)
    return Run(
        load=load,
        window_start_s=start_s,
        window_end_s=end_s,
        requests=records,
        chunk_gaps=driver.ledger.chunk_gaps,
        engines=sampler.histories(LAST_SCRAPE_S if driver.cut_short else 2 * TIMEOUT_S),
        cut_short=driver.cut_short,
        client_cpu_share=max((left.cpu_share for left in remains if left.cpu_share is not None), default=None),
        client_lag_s=max((left.lag_s for left in remains if left.lag_s is not None), default=None),
        notes=notes_on(plan, driver.ok, driver.ended_early, ended_late),
    )


class _Driver:
    def __init__(self, plan: Plan) -> None:
        self.ledger = Ledger()
        self.cut_short = False
        self.window = (0.0, 0.0)
        self.ok = self.ended_early = 0
        self._tokens_asked: Counter[str] = Counter()  # by class, of the finished replies that the server counted
        self._tokens_made: Counter[str] = Counter()
        self._plan = plan
        self._senders: list[Sender | Worker] = []
        self._in_flight: dict[int, Request] = {}
        self._told_start_s = math.inf
        self._timer: asyncio.Handle | None = None
        self._timer_s = math.inf
        self._failed, self._window_tokens = 0, 0.0
        self._ttft_s: dict[str, list[float]] = {name: [] for name in plan.load.classes}
        self._over = asyncio.Event()

    async def drive(self, watch: Watch | None) -> list[Remains]:
        try:
            processes = processes_for(self._plan.load)
            for _ in range(processes):
                self._senders.append((Sender if processes == 1 else Worker)(self._plan, self._ended))
            await asyncio.gather(*(each.ready.wait() for each in self._senders if isinstance(each, Worker)))
            self._source = RequestSource(self._plan.load, self._now_s())
            self._advance()
            await self._wait(watch)
            self._over.set()
            self.window = self._source.window(self._now_s())
            return await asyncio.gather(*(sender.finish() for sender in self._senders))
        finally:
            self._over.set()
            for sender in self._senders:
                sender.close()

    def asked_tokens(self, unfinished: Outcome) -> int | None:
        """The length that the reply was going to reach. Where replies end early, it is scaled as theirs were."""
        request = self._in_flight.get(unfinished.conversation)
        if request is None or (request.prompt and request.prompt.stops_itself):
            return None
        name = request.class_name
        share = min(self._tokens_made[name] / self._tokens_asked[name], 1.0) if self._tokens_asked[name] else 1.0
        return max(round(share * request.output_tokens), unfinished.record.output_tokens)

    async def _wait(self, watch: Watch | None) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(WATCH_EVERY_S):
                    await self._over.wait()
            if self._over.is_set() or (self._source.done(self._now_s()) and not self._in_overtime()):
                return
            enough = await asyncio.to_thread(watch, self._progress()) if watch else False
            if enough:
                self.cut_short = not self._source.done(self._now_s())
                return

    def _now_s(self) -> float:
        return monotonic() - self._plan.origin

    def _advance(self) -> None:
        source, now_s = self._source, self._now_s()
        if self._over.is_set():
            return
        if source.done(now_s):
            if not self._in_overtime():
                self._over.set()
            return
        if source.window_start_s != self._told_start_s:
            self._told_start_s = source.window_start_s
            for sender in self._senders:
                sender.set_window(source.window_start_s, source.window_end_s)
        for request in source.due(now_s, SENDS_AT_ONCE):
            self._in_flight[request.conversation] = request
            self._senders[request.conversation % len(self._senders)].send(request)
        if source.wake_s < self._timer_s:
            if self._timer:
                self._timer.cancel()
            self._timer_s = source.wake_s
            self._timer = asyncio.get_running_loop().call_later(max(source.wake_s - self._now_s(), 0), self._woken)

    def _woken(self) -> None:
        self._timer, self._timer_s = None, math.inf
        self._advance()

    def _in_overtime(self) -> bool:
        """Where a window was too short for any request to finish, wait a while for one, as long as tokens flow."""
        now_s = self._now_s()
        if self.ok or not self._in_flight or now_s > self._source.window_end_s + MAX_OVERTIME_S:
            return False
        heard = [sender.glance().last_token_s for sender in self._senders]
        return any(last_s is not None and now_s - last_s < OVERTIME_SILENCE_S for last_s in heard)

    def _ended(self, outcome: Outcome) -> None:
        request, record = self._in_flight.pop(outcome.conversation), outcome.record
        self.ledger.add(outcome)
        if record.ended_s > self._source.window_start_s:
            self._failed += record.status == "failed"
            if record.status == "ok":
                self.ok += 1
                self._window_tokens += record.window_tokens
                held = record.token_source == "usage" and not (request.prompt and request.prompt.stops_itself)
                self.ended_early += held and record.output_tokens < SHORT_SHARE * request.output_tokens
                self._tokens_asked[record.class_name] += held * request.output_tokens
                self._tokens_made[record.class_name] += held * record.output_tokens
        if record.measured and record.status == "ok" and record.first_token_s is not None:
            self._ttft_s[record.class_name].append(record.first_token_s - record.scheduled_s)
        self._source.ended(request, record.ended_s, ok=record.status == "ok", last_token_s=record.last_token_s)
        self._advance()

    def _progress(self) -> Progress:
        now_s, source, glances = self._now_s(), self._source, [sender.glance() for sender in self._senders]
        firsts = {number: first_s for glance in glances for number, first_s in glance.first_token_s.items()}
        ttft_s = {name: list(values) for name, values in self._ttft_s.items()}
        for number, request in self._in_flight.items():
            if request.measured:
                ttft_s[request.class_name].append(max(firsts.get(number, now_s) - request.scheduled_s, 0))
        in_flight = sum(each.window_tokens + each.window_chunks * self.ledger.tokens_per_chunk for each in glances)
        return Progress(
            elapsed_s=source.elapsed_s(now_s),
            share_done=source.share_done(now_s),
            requests_ok=self.ok,
            requests_failed=self._failed,
            output_tokens=self._window_tokens + in_flight,
            ttft_s=ttft_s,
        )
