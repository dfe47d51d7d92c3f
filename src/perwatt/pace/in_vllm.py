"""Paces vLLM's decoding, to save energy. Written by perwatt; it needs only Python and vLLM.

    PYTHONPATH=THIS_FOLDER PERWATT_PACE_MS=25 vllm serve MODEL \\
        --scheduler-cls perwatt_pace.scheduler --middleware perwatt_pace.Announce

PERWATT_PACE_MS             the time a token of a streamed request; with 0, only requests that ask are paced
PERWATT_PACE_UNSTREAMED=1   pace the requests that are not streamed, too
PERWATT_PACE_FIXED=1        ignore a request's own "vllm_xargs": {"perwatt_pace_ms": N}
PERWATT_PACE_ANY_VERSION=1  pace on a release of vLLM that this file does not know

vLLM's own scheduler still forms every step. This only delays the start of one, by waiting on the engine's input queue,
so that any arrival ends the wait. Where that is not known to be safe, and after any fault, vLLM runs at full speed.
"""

import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from perwatt.pace.rule import REQUEST_FIELD, SLOWEST_S, Pacer, Stream, period_of, rest_s

OLDEST_VLLM, NEWEST_VLLM = (0, 26), (0, 36)  # whose engine loops were read
KNOWN_VERSIONS = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST_VLLM, NEWEST_VLLM))
PACE_VARIABLE = "PERWATT_PACE_MS"
FIXED_VARIABLE = "PERWATT_PACE_FIXED"
UNSTREAMED_VARIABLE = "PERWATT_PACE_UNSTREAMED"
ANY_VERSION_VARIABLE = "PERWATT_PACE_ANY_VERSION"
GAUGE = "perwatt_pace_seconds"

STEP_SMOOTHING = 0.25  # the weight of the latest step in the estimate of the next
WORKER_SPIN_S = 0.002  # longer than the engine takes between two steps that follow each other

log = logging.getLogger("vllm.perwatt_pace")  # under vLLM's name, to be written where its lines are


class Options(NamedTuple):
    period_s: float
    fixed: bool
    unstreamed: bool

    def period_for(self, sampling: Any) -> float:
        if sampling is None:
            return 0.0
        own_s = self.period_s if self.unstreamed or sampling.output_kind.name == "DELTA" else 0.0
        return own_s if self.fixed else period_of((sampling.extra_args or {}).get(REQUEST_FIELD), own_s)

    def __str__(self) -> str:
        whom = "every request" if self.unstreamed else "streamed requests"
        pace = f"{self.period_s * 1000:g} ms a token for {whom}" if self.period_s else "full speed"
        return pace if self.fixed else f"{pace}, unless a request asks for its own pace"


class Unsafe(Exception):
    """Why this server is left at full speed."""


def known_version(version: str) -> bool:
    return OLDEST_VLLM <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST_VLLM


def checked_options(config: Any, version: str, env: Mapping[str, str]) -> Options:
    if not known_version(version) and env.get(ANY_VERSION_VARIABLE) != "1":
        way_out = f"Upgrade perwatt, or set {ANY_VERSION_VARIABLE}=1"
        raise Unsafe(f"this file knows vLLM {KNOWN_VERSIONS}, not {version}. {way_out}")
    if config.scheduler_config.scheduler_cls != f"{__name__}.scheduler":
        raise Unsafe(f"vLLM runs another scheduler, {config.scheduler_config.scheduler_cls}")
    if config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe:
        raise Unsafe("the data-parallel ranks of a mixture of experts step together, so one's rest would stall all")
    if config.parallel_config.pipeline_parallel_size > 1:
        raise Unsafe("pipeline parallelism keeps several steps in flight")
    if config.kv_transfer_config or config.ec_transfer_config:
        raise Unsafe("a connector's transfers advance only when the engine steps")
    if getattr(config, "diffusion_config", None):
        raise Unsafe("a diffusion model does not make a token each step")
    asked = env.get(PACE_VARIABLE) or "0"
    if not re.fullmatch(r"\d+(\.\d*)?", asked) or float(asked) > SLOWEST_S * 1000:
        raise Unsafe(f"{PACE_VARIABLE} is {asked!r}, and must be a number from 0 to {SLOWEST_S * 1000:g}")
    return Options(float(asked) / 1000, env.get(FIXED_VARIABLE) == "1", env.get(UNSTREAMED_VARIABLE) == "1")


class PacedLoop:
    """Stands between the engine's busy loop and its step."""

    def __init__(self, options: Options, pacer: Pacer, clock: Callable[[], float] = time.monotonic) -> None:
        self._options, self._pacer, self._clock = options, pacer, clock
        self._decoding: list[Any] = []  # the requests that had a token at the last turn
        self._step_s = 0.0  # what a decode step is expected to take
        self._spent_s = 0.0  # on the step in flight
        self._has_prompt = self._has_tokens = False  # of the step that this turn will deliver
        self._has_rested = self._broken = False

    def turn(self, engine: Any, step: Callable[[Any], bool]) -> bool:
        """One turn of the busy loop: a step, the delivery of the step in flight, or a rest."""
        if self._broken:
            return step(engine)
        try:
            in_flight = len(engine.batch_queue or ())
            wait_s = self._wait_s(engine, in_flight)
            if wait_s and not in_flight:
                self._rest(engine, wait_s)
                return False
        except Exception:
            self._broken = True
            log.exception("perwatt pace: off, serving at full speed: a fault in pacing")
            return step(engine)
        began_s = self._clock()
        executed = _deliver(engine, step) if wait_s else step(engine)
        self._record(began_s, delivered=len(engine.batch_queue or ()) <= in_flight)
        return executed

    def _wait_s(self, engine: Any, in_flight: int) -> float:
        """The rest that is due now or, under asynchronous scheduling, will be after the step in flight."""
        scheduler, now_s = engine.scheduler, self._clock()
        running, waiting = scheduler.get_request_counts()
        prompting = self._follow(scheduler.running, now_s)
        self._has_prompt = bool(waiting or prompting)
        self._has_tokens = not in_flight or any(request.num_output_placeholders for request in self._decoding)
        # A prompt whose last step is in flight has been served.
        unserved = waiting + sum(each.is_prefill_chunk or not each.num_output_placeholders for each in prompting)
        kv_usage = scheduler.kv_cache_manager.usage
        if not self._pacer.may_rest(now_s, unserved=unserved, running=running, kv_usage=kv_usage):
            return 0.0
        if not engine.is_running():  # It is shutting down, and drains at full speed.
            return 0.0
        free_s = now_s + in_flight * self._step_s
        dues_s = [free_s + self._options.period_for(request.sampling_params) for request in prompting]
        for request in self._decoding:
            stream = request.perwatt_stream
            stream.advance(request.num_output_tokens, now_s)
            # Placeholders count drafts too, but only one token of a step is sure.
            dues_s.append(stream.due_after(1, free_s) if request.num_output_placeholders else stream.due_s)
        return rest_s(free_s, dues_s, self._step_s)

    def _follow(self, running: list[Any], now_s: float) -> list[Any]:
        """Start the schedule of each request that has got its first token. Returns those still in their prompt."""
        decoding = [each for each in running if hasattr(each, "perwatt_stream") and not each.is_prefill_chunk]
        if len(decoding) < len(self._decoding):
            for request in self._decoding:
                if request.is_finished():
                    self._pacer.finished(request.num_output_tokens)
        self._decoding, prompting = decoding, []
        for request in set(running).difference(decoding) if len(decoding) < len(running) else ():
            if request.is_prefill_chunk or not request.num_output_tokens:
                prompting.append(request)
            else:
                request.perwatt_stream = Stream(self._options.period_for(request.sampling_params), now_s)
                decoding.append(request)
        return prompting

    def _rest(self, engine: Any, seconds: float) -> None:
        if not self._has_rested:
            self._has_rested = True
            executor, nodes = engine.model_executor, engine.vllm_config.parallel_config.nnodes
            if type(executor).__name__ == "MultiprocExecutor" and nodes == 1:  # so the workers can import this file
                executor.collective_rpc(_spin_briefly)
                return
        inputs = engine.input_queue
        with inputs.not_empty:  # What arrives stays on the queue, for the busy loop to take.
            if not inputs.queue:
                inputs.not_empty.wait(seconds)

    def _record(self, began_s: float, *, delivered: bool) -> None:
        now_s = self._clock()
        self._spent_s += now_s - began_s
        if self._has_prompt:
            self._pacer.ran_prompts(now_s - began_s, now_s)
        elif delivered and self._decoding and self._has_tokens:
            self._step_s += (self._spent_s - self._step_s) * (STEP_SMOOTHING if self._step_s else 1)
        if delivered:
            self._spent_s = 0.0


def _deliver(engine: Any, step: Callable[[Any], bool]) -> bool:
    """An engine whose scheduler has no requests hands out the step in flight, and starts no other."""
    engine.scheduler.has_requests = lambda: False
    try:
        return step(engine)
    finally:
        del engine.scheduler.has_requests


def _spin_briefly(_worker: Any) -> None:
    """Runs in each worker process. vLLM's spin for a second after each message, which is a core through every rest."""
    try:
        condition = import_module("vllm.distributed.device_communicators.shm_broadcast").SpinCondition
        wait = condition.wait
    except Exception:
        log.warning("perwatt pace: this worker will spin while the engine rests", exc_info=True)
        return

    def wait_briefly(self: Any, *args: Any, **kwargs: Any) -> Any:
        read_s = getattr(self, "last_read", None)
        if read_s != getattr(self, "perwatt_read_s", None):
            self.perwatt_read_s = read_s
            self.busy_loop_s = time.monotonic() - self.last_read + WORKER_SPIN_S
        return wait(self, *args, **kwargs)

    condition.wait = wait_briefly


def scheduler(*args: Any, **kwargs: Any) -> Any:
    """For `--scheduler-cls`. Returns the scheduler that vLLM would have chosen, and paces the loop around it."""
    config = kwargs["vllm_config"]
    own = _scheduler_class(config)(*args, **kwargs)
    try:
        options = checked_options(config, import_module("vllm").__version__, os.environ)
        sequences = getattr(own, "max_num_active_reqs", own.max_num_running_reqs)
        slots = min(sequences, own.max_num_scheduled_tokens // (1 + own.num_spec_tokens))
        loop = PacedLoop(options, Pacer(slots, kwargs["kv_cache_config"].num_blocks * kwargs["block_size"]))
        core = import_module("vllm.v1.engine.core").EngineCoreProc
        step = core._process_engine_step
        core._process_engine_step = lambda engine: loop.turn(engine, step)
    except Exception as error:
        log.warning("perwatt pace: off, serving at full speed: %s", error, exc_info=not isinstance(error, Unsafe))
    else:
        log.info("perwatt pace: on, %s", options)
    return own


def _scheduler_class(config: Any) -> Any:
    name = "AsyncScheduler" if getattr(config.scheduler_config, "async_scheduling", False) else "Scheduler"
    if getattr(config, "diffusion_config", None) and (diffusion := _diffusion_schedulers()):
        return getattr(diffusion, f"Diffusion{name}")
    module = "async_scheduler" if name == "AsyncScheduler" else "scheduler"
    return getattr(import_module(f"vllm.v1.core.sched.{module}"), name)


def _diffusion_schedulers() -> Any:
    try:
        return import_module("vllm.v1.core.sched.diffusion_scheduler")
    except ImportError:  # Earlier releases run diffusion models on the usual scheduler.
        return None


class Announce:
    """For `--middleware`. It shows the pace on /metrics, and leaves requests alone."""

    def __init__(self, app: Any) -> None:
        self._app, self._announced = app, False

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if not self._announced and scope["type"] == "http":
            self._announced = True
            try:
                _show(checked_options(scope["app"].state.vllm_config, import_module("vllm").__version__, os.environ))
            except Unsafe as error:
                log.warning("perwatt pace: off, serving at full speed: %s", error)
            except Exception:
                log.warning("perwatt pace: /metrics will not show the pace", exc_info=True)
        await self._app(scope, receive, send)


def _show(options: Options) -> None:
    gauge = import_module("prometheus_client").Gauge(  # vLLM brings it
        GAUGE, "The server's own pace, in seconds a token.", ["fixed", "unstreamed"], multiprocess_mode="max"
    )
    gauge.labels(str(options.fixed).lower(), str(options.unstreamed).lower()).set(options.period_s)
