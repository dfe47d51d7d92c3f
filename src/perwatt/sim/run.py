"""One run in virtual time: the workload's source, the router's own policies and the engines, event by event."""

import heapq
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from operator import attrgetter

from msgspec.structs import replace

from perwatt.engines.known import SIMULATED_ENGINE
from perwatt.records.errors import InputError
from perwatt.records.failure import Failure
from perwatt.records.load import Load
from perwatt.records.run import Progress, RequestRecord, Run
from perwatt.router.config import RouterConfig
from perwatt.router.policies import Dispatcher, Ticket
from perwatt.router.prefixes import prefix_of_blocks
from perwatt.sim.cluster import Cluster
from perwatt.sim.engine import Engine
from perwatt.sim.frontend import INTAKE_SLICE_S
from perwatt.sim.startup import ClusterConfig
from perwatt.sim.traffic import Call, Sender, wants_top_p
from perwatt.workload.source import RequestSource

SAMPLE_EVERY_S = 1.0
FULL_RATE_SAMPLES = 1000  # later samples are sparser, so that a week's trace does not take one a second
MAX_IN_FLIGHT = 500_000  # past this, memory would run out before the run said anything new

Watch = Callable[[Progress], bool]
_WAKE, _LOAD = attrgetter("wake_s"), attrgetter("load")


def simulate(
    config: ClusterConfig,
    load: Load,
    router: RouterConfig | None = None,
    watch: Watch | None = None,
    limit_s: float = math.inf,
) -> Run:
    """The run is cut short after `limit_s`, warm-up included."""
    return Simulation(config, load, router).run(watch, limit_s)


class Simulation:
    def __init__(self, config: ClusterConfig, load: Load, router: RouterConfig | None) -> None:
        top_p = any(wants_top_p(request_class.fields) for request_class in load.classes.values())
        self._step = replace(config.step, top_p=top_p)
        config = replace(config, step=self._step)
        if router is None and len(config.places) > 1:
            router = RouterConfig()
        self._load, self._context_tokens = load, config.context_tokens
        self._source, self._sender, self._cluster = (
            RequestSource(load),
            Sender(load, config),
            Cluster(config, load.seed),
        )
        self._router: Dispatcher[Call] | None = Dispatcher(router, len(config.places)) if router else None
        self._server_pace_s = config.pace_s
        self._in_flight: dict[Call, None] = {}
        self._unread: defaultdict[int, deque[Call]] = defaultdict(deque)  # not yet read by each replica's API server
        self._records: list[RequestRecord] = []
        self._deliveries: list[tuple[float, int, list[Call]]] = []  # last tokens on their way through an API server
        self._order = itertools.count()
        self._joules_before: float | None = None  # set when the window opens
        self._ttft_s: dict[str, list[float]] = {name: [] for name in load.classes}
        self._ended: Counter[str] = Counter()  # measured requests, by status
        self._window_tokens = 0.0  # of the requests that have ended

    def run(self, watch: Watch | None, limit_s: float) -> Run:
        source, cluster, deliveries, router = self._source, self._cluster, self._deliveries, self._router
        now_s = sample_s = 0.0
        while True:
            if self._joules_before is None and now_s >= source.window_start_s:
                self._open_window(now_s)
            if source.done(now_s) or now_s >= limit_s:
                break
            if now_s >= sample_s:
                cluster.sample(now_s)
                sample_s += max(SAMPLE_EVERY_S, now_s / FULL_RATE_SAMPLES)
                if watch and now_s and watch(self._progress(now_s)):
                    break
            if source.wake_s <= now_s:
                self._send(now_s)
            if router:
                self._route(router, now_s)
            until_s = min(sample_s, limit_s, source.wake_s, (router and router.due_s) or math.inf)
            if self._unread:
                until_s = min(until_s, *[self._read_in(replica, now_s) for replica in list(self._unread)])
            if self._joules_before is None:
                until_s = min(until_s, source.window_start_s)
            now_s = self._run_engines(now_s, until_s)
            while deliveries and deliveries[0][0] <= now_s:
                for call in heapq.heappop(deliveries)[2]:
                    self._end(call, now_s)
        return self._result(now_s)

    def _run_engines(self, now_s: float, until_s: float) -> float:
        """Go on until then, or until a request ends. Returns the time."""
        engines, deliveries = self._cluster.engines, self._deliveries
        engine = engines[0]
        while True:
            if len(engines) > 1:
                engine = min(engines, key=_WAKE)
            if deliveries and deliveries[0][0] < until_s:
                until_s = deliveries[0][0]
            if engine.wake_s >= until_s:
                return max(now_s, until_s)
            now_s = max(now_s, engine.wake_s)
            self._wake(engine, now_s)

    def _wake(self, engine: Engine, now_s: float) -> None:
        started, ended = engine.wake(now_s)
        if not started and not ended:
            return
        seen_s = now_s + engine.late_s + engine.frontend.delay_s(now_s)
        for sequence in started:
            record = sequence.owner.record
            record.first_token_s, record.cached_tokens = seen_s, sequence.cached_tokens
            self._first_token(engine, record, seen_s)
            if self._router:
                self._router.first_token(sequence.owner.ticket, seen_s)
        if ended:
            for sequence in ended:
                sequence.owner.record.last_token_s = seen_s
            heapq.heappush(self._deliveries, (seen_s, next(self._order), [sequence.owner for sequence in ended]))

    def _first_token(self, engine: Engine, record: RequestRecord, seen_s: float) -> None:
        if record.measured:
            self._ttft_s[record.class_name].append(seen_s - record.scheduled_s)

    def _send(self, now_s: float) -> None:
        for request in self._source.due(now_s):
            call = self._sender.call(request)
            call.sequence.owner = call
            self._in_flight[call] = None
            self._records.append(call.record)
            if request.prompt_tokens + request.output_tokens > self._context_tokens:
                self._end(call, now_s, Failure.http(400, f"the request is longer than {self._context_tokens} tokens"))
            elif self._router:
                self._submit(self._router, call, now_s)
            else:
                self._unread[0].append(call)
        if len(self._in_flight) > MAX_IN_FLIGHT:
            raise InputError(f"Over {MAX_IN_FLIGHT:,} requests are waiting, the simulator's limit. Lower the rate.")

    def _submit(self, router: Dispatcher[Call], call: Call, now_s: float) -> None:
        sequence, tenant = call.sequence, self._load.classes[call.request.class_name].tenant
        if not sequence.priority and sequence.prompt_tokens < (router.config.priority_below or 0):
            sequence.priority = SIMULATED_ENGINE.priorities["high"]
        call.ticket = Ticket(call, sequence.prompt_tokens, tenant or "", sequence.priority)
        if sequence.period_s != self._server_pace_s:  # the router sees only a request's own
            call.ticket.pace_s = sequence.period_s
        if router.config.follows_prefixes:
            call.ticket.prefix = prefix_of_blocks(call.request.blocks)
        router.submit(call.ticket, now_s)

    def _route(self, router: Dispatcher[Call], now_s: float) -> None:
        for ticket in router.release(now_s):
            self._unread[ticket.replica or 0].append(ticket.item)
        for ticket in router.shed():
            ticket.item.ticket = None
            self._end(ticket.item, now_s, Failure.http(429, "the router's queue is full"))

    def _read_in(self, replica: int, now_s: float) -> float:
        """Give its API server the requests that it has time for. Returns when to come back with the rest."""
        ranks, unread = self._cluster.replicas[replica], self._unread[replica]
        frontend = ranks[0].frontend
        while unread:
            if (delay_s := frontend.delay_s(now_s)) > INTAKE_SLICE_S:
                return now_s + delay_s - INTAKE_SLICE_S / 2
            call = unread.popleft()
            call.engine = ranks[0] if len(ranks) == 1 else min(ranks, key=_LOAD)
            call.engine.receive(call.sequence, frontend.take_in(now_s, call.sequence.prompt_tokens))
        del self._unread[replica]
        return math.inf

    def _end(self, call: Call, now_s: float, failure: Failure | None = None) -> None:
        record = call.record
        del self._in_flight[call]
        record.ended_s, call.sequence.owner = now_s, None
        if failure:
            record.fail(failure)
            record.prompt_tokens = None
        else:
            record.status, record.output_tokens = "ok", call.sequence.produced
            if self._joules_before is not None:
                record.window_tokens = record.output_tokens - call.tokens_before
                self._window_tokens += record.window_tokens
        if record.measured:
            self._ended[record.status] += 1
        if self._router and call.ticket:
            self._router.finish(call.ticket, None if failure else now_s, record.output_tokens)
        self._source.ended(call.request, now_s, ok=not failure)

    def _open_window(self, now_s: float) -> None:
        self._cluster.sample(now_s)
        self._joules_before = self._cluster.joules
        self._cluster.take_gaps()
        for call in self._in_flight:
            call.tokens_before = call.tokens_at(now_s)

    def _progress(self, now_s: float) -> Progress:
        ttft_s, tokens = {name: list(times_s) for name, times_s in self._ttft_s.items()}, self._window_tokens
        for call in self._in_flight if self._joules_before is not None else ():
            if (record := call.record).first_token_s is not None:
                tokens += call.tokens_at(now_s) - call.tokens_before
            elif record.measured:
                ttft_s[record.class_name].append(now_s - record.scheduled_s)
        start_s = self._source.window_start_s
        return Progress(
            elapsed_s=now_s - (start_s if start_s < math.inf else max(self._load.warmup_s, now_s + SAMPLE_EVERY_S)),
            share_done=self._source.share_done(now_s),
            requests_ok=self._ended["ok"],
            requests_failed=self._ended["failed"],
            output_tokens=tokens,
            ttft_s=ttft_s,
            joules=None if self._joules_before is None else self._cluster.joules - self._joules_before,
        )

    def _result(self, now_s: float) -> Run:
        self._cluster.sample(now_s)
        for call in self._in_flight:
            record, tokens = call.record, call.tokens_at(now_s)
            record.ended_s, record.output_tokens = now_s, round(tokens)
            record.asked_tokens = call.request.output_tokens
            if self._joules_before is not None:
                record.window_tokens = max(0, tokens - call.tokens_before)
            if tokens:
                record.last_token_s = now_s
            else:
                record.first_token_s = record.last_token_s = None
        unstreamed = {name for name, each in self._load.classes.items() if not each.stream}
        for record in self._records if unstreamed else ():
            if record.class_name in unstreamed:  # Its client sees the whole reply at once, or nothing.
                record.first_token_s = record.last_token_s = record.last_token_s if record.status == "ok" else None
                record.first_chunk_tokens = record.output_tokens = record.output_tokens * (record.status == "ok")
        start_s, end_s = self._source.window(now_s)
        return Run(
            load=self._load,
            window_start_s=start_s,
            window_end_s=end_s,
            requests=self._records,
            gpus=self._cluster.gpus(),
            engines=self._cluster.histories,
            chunk_gaps={name: gaps for name, gaps in self._cluster.take_gaps().items() if name not in unstreamed},
            simulated=True,
            cut_short=not self._source.done(now_s),
        )
