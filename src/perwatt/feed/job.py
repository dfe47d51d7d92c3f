"""The job: which row goes to which replica next, and what becomes of each answer."""

import asyncio
import heapq
import itertools
import os
import random
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from perwatt.feed.concurrency import ConcurrencySearch, Mark
from perwatt.feed.hosted import Adapter
from perwatt.feed.pending import PendingRows
from perwatt.feed.replica import Replica
from perwatt.feed.results import Results
from perwatt.feed.rows import Row
from perwatt.feed.sender import Answer, Sender
from perwatt.feed.workers import Worker
from perwatt.host.open_files import allow_many_open_files
from perwatt.net.http import UNREACHABLE
from perwatt.net.loop import spawn
from perwatt.records.errors import PerwattError

ATTEMPTS, OVERLOADED_ATTEMPTS = 6, 8
FIRST_WAIT_S, LONGEST_WAIT_S = 0.25, 8.0
OVERLOADED = (429, 503, 504)
# A 401 is retried because a check of the server then tells a wrong key, which ends the job, from a wrong row.
RETRIED_CLIENT_ERRORS = (401, 408, 409, 425, 429)
STREAK = 8  # failures in a row that point at the replica, not at the rows
START_WAIT_S = 10.0
GUARD_S = 1.0  # how often to check that the output file still exists
MOST_IN_FLIGHT = 20_000  # per replica; one address has 28,000 local ports
PROMPT_TOKENS_PER_TOKEN = 16  # prefilling this many tokens takes about as long as decoding one
SPARE_FILES = 64  # file descriptors reserved for uses other than connections
MOST_WAITING = 256  # no new row starts while this many wait for a retry
BUSY_CORE, BUSY_FOR_S, MOST_WORKERS = 0.85, 2.0, 8


@dataclass(frozen=True, slots=True)
class Options:
    urls: tuple[str, ...]
    key: str = ""
    timeout_s: float = 3600.0
    concurrency: int | None = None  # fixed, for each replica
    processes: int | None = None


@dataclass(slots=True)
class Tally:
    ok: int = 0
    failed: int = 0
    retries: int = 0
    prompt_tokens: int | None = None
    output_tokens: int | None = None


class Job:
    def __init__(self, options: Options, source: PendingRows, results: Results, say: Callable[[str], None]) -> None:
        self.options, self.source, self.results, self.say = options, source, results, say
        most = max(1, min(MOST_IN_FLIGHT, (allow_many_open_files() - SPARE_FILES) // len(options.urls) - 2))
        fixed = options.concurrency and min(options.concurrency, most)
        self.replicas = [
            Replica(url, index, options.key, ConcurrencySearch(most, fixed)) for index, url in enumerate(options.urls)
        ]
        self.tally = Tally()
        self.errors: Counter[str] = Counter()  # by code
        self.first_errors: dict[str, str] = {}
        self.origin = time.monotonic()
        self.steady_until_s = 0.0  # when the last new row went out
        self._sender = Sender(self.replicas, options.timeout_s, self._answered)
        self.senders: list[Sender | Worker] = [self._sender]
        self._adapter = Adapter(source.defaults.model, say)
        self._numbers = itertools.count()
        self._flying: dict[int, tuple[Row, int, Replica, Mark]] = {}  # with the attempts that each has used
        self._waiting: list[tuple[float, int, Row, int]] = []  # a heap, by the time of the next attempt
        self._due: deque[tuple[Row, int]] = deque()
        self._started = self._stepping = False
        self._over = asyncio.Event()

    async def run(self) -> None:
        spawn(self._sender.keep_sweeping())
        spawn(self._keep_going())
        spawn(self._keep_guarding_the_output())
        spawn(self._keep_enough_workers())
        for replica in self.replicas:
            spawn(replica.keep_watching(self.source.defaults.model, self._checked))
            spawn(replica.keep_scraping(self.origin, self._wake))
        try:
            await self._over.wait()
            self.results.check_in_place()
        finally:
            self._over.set()
            self.source.stop()

    async def _keep_going(self) -> None:
        """Waits and pauses end by this tick."""
        while True:
            await asyncio.sleep(FIRST_WAIT_S / 10)
            self._wake()
            # A server that never answered is more likely a mistyped URL than one that will come back.
            if time.monotonic() - self.origin > START_WAIT_S and not any(r.ever_answered for r in self.replicas):
                first = self.replicas[0]
                raise PerwattError(f"No answer from {first.url}: {first.fault}. Check --url, or start the server.")

    async def _keep_guarding_the_output(self) -> None:
        while True:
            await asyncio.sleep(GUARD_S)
            self.results.check_in_place()

    async def _keep_enough_workers(self) -> None:
        options = self.options
        # Two cores stay free: one for the job itself, and one for whatever else runs here.
        spare = min(MOST_WORKERS, len(os.sched_getaffinity(0)) - 2) if hasattr(os, "sched_getaffinity") else 0
        for _ in range(spare if options.processes is None else options.processes - 1):
            while options.processes is None:
                cpu_s = time.process_time()
                await asyncio.sleep(BUSY_FOR_S)
                if time.process_time() - cpu_s > BUSY_FOR_S * BUSY_CORE:
                    break
            spawn(Worker(options.urls, options.key, options.timeout_s, self._answered).run(self.senders.append))

    def _checked(self, replica: Replica, fault: str | None, hangs: bool) -> None:
        if fault != replica.fault and (fault or replica.ok or self.tally.retries):
            others = any(other.fault is None for other in self.replicas if other is not replica)
            then = "The others go on." if others else "The job waits for it."
            self.say(f"{replica.url} is away: {fault}. {then}" if fault else f"{replica.url} is back.")
        if replica.fault and not fault:
            replica.search.forget()
            replica.failures = replica.refusals = 0
        replica.fault = fault
        for sender in self.senders if hangs else []:
            sender.abandon(replica.index)
        if not (fault or self._started):
            self._started, defaults = True, self.source.defaults
            self.source.defaults = replace(defaults, model=defaults.model or next(iter(replica.models), None))
            self.source.start(self._wake)
        self._wake()

    def _wake(self) -> None:
        if not self._stepping:
            self._stepping = True
            asyncio.get_running_loop().call_soon(self._step)

    def _step(self) -> None:
        self._stepping, now_s = False, time.monotonic()
        if self._over.is_set():
            return
        while self._waiting and self._waiting[0][0] <= now_s:
            self._due.append(heapq.heappop(self._waiting)[2:])
        open_replicas = self.replicas
        while open_replicas:
            open_replicas = [replica for replica in open_replicas if self._offer(replica, now_s)]
        self.results.flush()
        if self.source.exhausted and not self.steady_until_s:
            self.steady_until_s = now_s - self.origin
            for replica in self.replicas:
                replica.steady_limit = replica.search.limit
                replica.mean_in_flight = replica.search.busy_s / self.steady_until_s
        if self.source.exhausted and not (self._flying or self._waiting or self._due):
            self._over.set()

    def _offer(self, replica: Replica, now_s: float) -> bool:
        """Send it one more row, if it should have one."""
        if replica.fault or replica.search.in_flight >= replica.search.limit or now_s < replica.paused_until_s:
            return False
        row, attempts = None, 0
        if replica.failures >= STREAK and self._on_trial(replica):
            # It gets one new row now and then, so that no row uses up its attempts on the replica's own trouble.
            if not replica.search.in_flight and now_s >= replica.next_trial_s:
                row = self._new_row()
        elif self._due:
            row, attempts = self._due.popleft()
        elif len(self._waiting) < max(MOST_WAITING, replica.search.limit):
            row = self._new_row()
        if row is None:
            return False
        self._adapter.adapt(row)
        number = next(self._numbers)
        self._flying[number] = row, attempts + 1, replica, replica.search.sent(now_s)
        # With worker processes, the main one only reads and writes files.
        senders = self.senders[1:] if len(self.senders) > 2 else self.senders
        senders[number % len(senders)].send(number, replica.index, row.path, row.body)
        return True

    def _on_trial(self, replica: Replica) -> bool:
        sound = any(other.fault is None and other.failures < STREAK for other in self.replicas)
        return sound or (replica.refusals >= STREAK and not self.source.exhausted)

    def _new_row(self) -> Row | None:
        while (row := self.source.take()) and row.fault:
            self._fail(row, None, "invalid_line", row.fault)
        return row

    def _answered(self, answer: Answer) -> None:
        now_s, tally = time.monotonic(), self.tally
        row, attempts, replica, mark = self._flying.pop(answer.number)
        replica.replies += answer.status > 0
        work = 1 + (answer.output_tokens or 0) + (answer.prompt_tokens or 0) / PROMPT_TOKENS_PER_TOKEN
        replica.search.ended(mark, now_s, None if answer.error else work)
        if answer.error is None:
            self.results.add(row, _response(answer), None)
            replica.ok, replica.failures, replica.refusals = replica.ok + 1, 0, 0
            tally.ok += 1
            tally.prompt_tokens = _plus(tally.prompt_tokens, answer.prompt_tokens)
            tally.output_tokens = _plus(tally.output_tokens, answer.output_tokens)
        elif answer.status == UNREACHABLE:
            self._due.append((row, attempts - 1))
            self._checked(replica, answer.error, False)
            replica.check_now.set()
        elif self._can_be_adapted(row, answer):
            self._due.append((row, attempts - 1))
        elif self._is_permanent(answer.status):
            self._fail(row, answer, f"http_{answer.status}", answer.error)
        else:
            self._slow_down(replica, answer, now_s)
            self._retry(row, attempts, answer, now_s)
        if not self._over.is_set():
            self._offer(replica, now_s)
            self._wake()

    def _can_be_adapted(self, row: Row, refusal: Answer) -> bool:
        served = dict.fromkeys(model for replica in self.replicas for model in replica.models)
        self._adapter.learn(row, refusal, served, self.source.models)
        return self._adapter.adapt(row)

    def _is_permanent(self, status: int) -> bool:
        # One replica with the wrong model gives 404 at once, and would so take most rows from the others.
        elsewhere = status == 404 and len(self.replicas) > 1
        return 300 <= status < 500 and status not in RETRIED_CLIENT_ERRORS and not elsewhere

    def _slow_down(self, replica: Replica, answer: Answer, now_s: float) -> None:
        replica.check_now.set()
        replica.failures += 1
        replica.refusals += answer.status in (*OVERLOADED, 502)
        replica.next_trial_s = now_s + _wait_s(replica.failures - STREAK - replica.search.limit)
        if answer.status in OVERLOADED:
            replica.search.refused()
        if answer.retry_after_s and replica.failures > 1:  # one refusal may be about its row; two are about us
            replica.paused_until_s = max(replica.paused_until_s, now_s + answer.retry_after_s)

    def _retry(self, row: Row, attempts: int, answer: Answer, now_s: float) -> None:
        if attempts >= (OVERLOADED_ATTEMPTS if answer.status in OVERLOADED else ATTEMPTS):
            code = f"http_{answer.status}" if answer.status >= 300 else "no_reply"
            self._fail(row, answer, code, f"After {attempts} attempts: {answer.error}")
        else:
            self.tally.retries += 1
            wait_s = max(answer.retry_after_s, _wait_s(attempts - 1))
            heapq.heappush(self._waiting, (now_s + wait_s, answer.number, row, attempts))

    def _fail(self, row: Row, answer: Answer | None, code: str, message: str) -> None:
        response = _response(answer) if answer and answer.status >= 300 else None
        self.results.add(row, response, {"code": code, "message": message})
        self.tally.failed += 1
        self.errors[code] += 1
        if code not in self.first_errors:
            self.first_errors[code] = f"{row.custom_id[:80]}: {message}"
            self.say(f"The first error row with {code} is {self.first_errors[code]}")


def _wait_s(doublings: int) -> float:
    return min(FIRST_WAIT_S * 2.0 ** min(max(doublings, 0), 16), LONGEST_WAIT_S) * random.uniform(0.8, 1.2)


def _plus(total: int | None, count: int | None) -> int | None:
    return total if count is None else (total or 0) + count


def _response(answer: Answer) -> dict[str, Any]:
    body = msgspec.Raw(answer.body) if answer.body else None
    return {"status_code": answer.status, "request_id": answer.request_id, "body": body}
