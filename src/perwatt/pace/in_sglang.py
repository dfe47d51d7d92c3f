"""Pacing inside SGLang.

SGLang's own scheduler still forms every batch. This only delays the forming of one, by polling the socket that requests
come on, so that any arrival ends the wait.
"""

import inspect
import math
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from perwatt.pace.hooks import require_attributes, when_imported, wrap_methods
from perwatt.pace.loop import TOOLS_FIELD, Load, PacedLoop, Wish, log
from perwatt.pace.options import Options
from perwatt.pace.rule import Capacity
from perwatt.pace.startup import DRAINING_FILE, shared_folder, start_loop
from perwatt.pace.support import Setup


def register_sglang() -> None:
    """The entry point in `sglang.srt.plugins`. SGLang calls it once in each of its processes."""
    when_imported("sglang.srt.managers.scheduler".__eq__, _attach_to_sglang_scheduler)
    when_imported(
        "sglang.srt.entrypoints.openai.protocol".__eq__,
        lambda module: wrap_methods(module, "to_sampling_params", _mark_sglang_tools),
    )
    when_imported(
        "sglang.srt.managers.tokenizer_manager".__eq__,
        lambda module: wrap_methods(module, "sigterm_handler", _announce_drain),
    )
    shared_folder()  # It must exist before the schedulers start.


def _attach_to_sglang_scheduler(module: Any) -> None:
    if not wrap_methods(module, "run_event_loop", _run_paced_sglang):
        log.warning("perwatt pace: off, serving at full speed. This release has another scheduler. Upgrade perwatt.")


def _run_paced_sglang(own: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    rank = 0
    with suppress(Exception):  # The self-check reports it.
        rank = _sglang_parallelism().dp_rank or 0
    loop = start_loop(
        SglangLoop, rank, lambda _: _sglang_setup(scheduler), lambda options: _check_sglang(scheduler, options)
    )
    if not loop.obstacle:
        early, form = scheduler.should_process_last_batch_early, scheduler.get_next_batch_to_run
        scheduler.should_process_last_batch_early = lambda last: early(last) or loop.delivers_first(scheduler, last)

        def rest_and_form(running_batch: Any, last_batch: Any) -> Any:
            if loop.rest(scheduler):  # An arrival may have changed both batches.
                running_batch, last_batch = scheduler.running_batch, scheduler.last_batch
            return form(running_batch=running_batch, last_batch=last_batch)

        scheduler.get_next_batch_to_run = rest_and_form
    return own(scheduler, *args, **kwargs)


def _mark_sglang_tools(own: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    sampling = own(request, *args, **kwargs)
    if getattr(request, "tools", None) and isinstance(sampling, dict):
        sampling["custom_params"] = {**(sampling.get("custom_params") or {}), TOOLS_FIELD: 1}
    return sampling


def _announce_drain(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """At SIGTERM the HTTP server waits for the open requests, and tells the scheduler only afterwards."""
    with suppress(OSError):
        Path(shared_folder(), DRAINING_FILE).touch()
    return own(*args, **kwargs)


def _sglang_parallelism() -> Any:
    return import_module("sglang.srt.runtime_context").get_parallel()


def _sglang_setup(scheduler: Any) -> Setup:
    parallel, args = _sglang_parallelism(), scheduler.server_args
    offloads = ("enable_hierarchical_cache", "enable_lmcache", "enable_flexkv")
    return Setup(
        engine="SGLang",
        version=import_module("sglang").__version__,
        generates=scheduler.is_generation,
        diffusion=scheduler.dllm_config is not None,
        pipeline_stages=parallel.pp_size,
        ranks_in_lockstep=parallel.attn_dp_size > 1,
        scheduler_on_each_gpu=parallel.tp_size > 1,
        connector=scheduler.disaggregation_mode.name != "NULL" or any(getattr(args, name, False) for name in offloads),
        native_front_end=scheduler.rust_server is not None,
        slots=scheduler.max_running_requests,
    )


def _check_sglang(scheduler: Any, options: Options) -> "SglangLoop":
    # `--max-queued-requests` counts only the requests that wait, so pacing can't bring a server nearer to it.
    capacity = Capacity(
        slots=scheduler.max_running_requests,
        kv_tokens=scheduler.max_total_num_tokens,
        lora_slots=scheduler.max_device_loras if scheduler.enable_lora else math.inf,
    )
    request_class = import_module("sglang.srt.managers.schedule_batch").Req
    require_attributes(request_class, "stream", "sampling_params", "output_ids", "lora_id", "finished", "time_stats")
    for method, parameters in {
        scheduler.get_next_batch_to_run: ["running_batch", "last_batch"],
        scheduler.should_process_last_batch_early: ["last_batch"],
        scheduler.ingest_requests: ["stop_at_pause"],
    }.items():
        if list(inspect.signature(method).parameters) != parameters:
            raise TypeError(f"{method.__name__} takes other arguments")
    loop = SglangLoop(options, capacity)
    loop.wait_s(loop.load_of(scheduler))
    scheduler.recv_from_tokenizer.poll(0)
    return loop


class SglangLoop(PacedLoop):
    """Runs before the scheduler forms each batch."""

    _formed_s = 0.0  # when the last batch was formed
    _was_in_flight = 0  # the steps that were in flight then

    def wish_of(self, request: Any) -> Wish:
        sampling = request.sampling_params
        return Wish(request.stream, sampling.custom_params or {}, sampling.max_new_tokens or math.inf)

    def tokens_made(self, request: Any) -> int:
        return len(request.output_ids)

    def age_s(self, request: Any) -> float:
        return float(time.perf_counter() - request.time_stats.scheduler_recv_time)

    def is_finished(self, request: Any) -> bool:
        return bool(request.finished())

    def is_in_step(self, request: Any) -> bool:
        return True

    def load_of(self, scheduler: Any) -> Load:
        # The requests of the last prefill have not been merged into the running batch yet.
        batches = [batch for batch in (scheduler.running_batch, scheduler.last_batch) if batch is not None]
        running = list(dict.fromkeys(request for batch in batches for request in batch.reqs if not request.finished()))
        queued = len(scheduler.waiting_queue) + len(scheduler.grammar_manager)
        return Load(
            decoding=[request for request in running if request.output_ids],
            prompting=[request for request in running if not request.output_ids],
            unserved=queued + (scheduler.chunked_req is not None),
            kv_usage=scheduler.pool_stats_observer.get_pool_stats().get_max_pool_usage(),
            steps_in_flight=len(scheduler.inflight_steps),
            adapters=len({request.lora_id for request in running}) if scheduler.enable_lora else 0,
            draining=scheduler.gracefully_exit or not scheduler.pause_state.may_launch(),
        )

    def delivers_first(self, scheduler: Any, last_batch: Any) -> bool:
        """The overlap loop delivers a step only after it has launched the next, which would be after the rest."""
        return last_batch is not None and self._due_rest_s(scheduler) > 0

    def rest(self, scheduler: Any) -> bool:
        """Rest until a step is due or a request has arrived. Returns whether any input was taken in."""
        in_flight, took_input = len(scheduler.inflight_steps), False
        if scheduler.last_batch is not None:
            self.stepped(self.clock() - self._formed_s, delivered=in_flight <= self._was_in_flight)
        # The poll counts in whole milliseconds.
        while (wait_ms := int(1000 * self._due_rest_s(scheduler))) and not in_flight:
            began_s = self.clock()
            arrived = scheduler.recv_from_tokenizer.poll(wait_ms)
            self.paused_s += self.clock() - began_s
            if arrived:
                scheduler.ingest_requests(stop_at_pause=True)  # The request joins the batch that is formed next.
                took_input = True
        self._formed_s, self._was_in_flight = self.clock(), in_flight
        return took_input

    def _due_rest_s(self, scheduler: Any) -> float:
        try:
            return 0.0 if self.obstacle else self.wait_s(self.load_of(scheduler))
        except Exception:
            self.fail()
            return 0.0
