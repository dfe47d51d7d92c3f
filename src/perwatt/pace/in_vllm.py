"""Pacing inside vLLM.

vLLM's own scheduler still forms every step. This only delays the start of one, by waiting on the engine's input queue,
so that any arrival ends the wait.
"""

import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from perwatt.pace.hooks import require_attributes, when_imported, wrap_methods
from perwatt.pace.loop import TOOLS_FIELD, Load, PacedLoop, Wish, log
from perwatt.pace.metrics import serve_metrics
from perwatt.pace.options import Options
from perwatt.pace.rule import Capacity
from perwatt.pace.startup import shared_folder, start_loop
from perwatt.pace.support import Setup

RUST_VARIABLE = "VLLM_USE_RUST_FRONTEND"
RANKS_VARIABLE = "PERWATT_PACE_RANKS"  # A server's first process sets it for the engine cores.
WORKER_SPIN_S = 0.002  # longer than the engine takes between two steps that follow each other


def register_vllm() -> None:
    """The entry point in `vllm.general_plugins`. vLLM calls it in each of its processes, and would die of an error."""
    when_imported("vllm.v1.engine.core".__eq__, _attach_to_vllm_core)
    when_imported(
        re.compile(r"vllm\.entrypoints\..*protocol").fullmatch,
        lambda module: wrap_methods(module, "to_sampling_params", _mark_vllm_tools),
    )
    when_imported(
        "vllm.engine.arg_utils".__eq__, lambda module: wrap_methods(module, "create_engine_config", _note_vllm_ranks)
    )
    try:
        folder = shared_folder()  # It must exist before the engine core starts.
    except OSError:
        return  # The core logs that there will be no metrics.
    when_imported("prometheus_client".__eq__, lambda module: serve_metrics(module, folder))


def _attach_to_vllm_core(core: Any) -> None:
    if not wrap_methods(core, "run_busy_loop", _run_paced_vllm):
        log.warning("perwatt pace: off, serving at full speed. This release has another engine loop. Upgrade perwatt.")


def _run_paced_vllm(own: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    # vLLM enters its loop again after it has recovered from a fault.
    if "_process_engine_step" not in vars(engine):
        loop = start_loop(
            VllmLoop,
            getattr(engine, "engine_index", 0),
            lambda options: _vllm_setup(engine, options),
            lambda options: _check_vllm(engine, options),
        )
        if step := getattr(engine, "_process_engine_step", None):
            engine._process_engine_step = lambda: loop.turn(engine, step)
    return own(engine, *args, **kwargs)


def _mark_vllm_tools(own: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    sampling = own(request, *args, **kwargs)
    if getattr(request, "tools", None) and hasattr(sampling, "extra_args"):
        sampling.extra_args = {**(sampling.extra_args or {}), TOOLS_FIELD: 1}
    return sampling


def _note_vllm_ranks(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Each data-parallel rank of a dense model is told that it is the only one, so their number is passed on here."""
    config = own(*args, **kwargs)
    with suppress(AttributeError):
        os.environ[RANKS_VARIABLE] = str(config.parallel_config.data_parallel_size)
    return config


def uses_rust_front_end(setting: str | None) -> bool:
    """With `auto`, vLLM chooses Python wherever a plugin is installed."""
    return (setting or "0").lower() not in ("0", "auto", "false")


def _vllm_setup(engine: Any, options: Options) -> Setup:
    config, scheduler = engine.vllm_config, type(engine.scheduler)
    has_own_pace = bool(options.period_s or options.control_path)
    return Setup(
        engine="vLLM",
        version=import_module("vllm").__version__,
        generates=config.model_config.runner_type == "generate",
        diffusion=bool(getattr(config, "diffusion_config", None)),
        other_scheduler=None if scheduler.__module__.startswith("vllm.") else scheduler.__qualname__,
        pipeline_stages=config.parallel_config.pipeline_parallel_size,
        ranks_in_lockstep=config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe,
        connector=bool(config.kv_transfer_config or config.ec_transfer_config),
        hides_streaming=uses_rust_front_end(os.environ.get(RUST_VARIABLE)) and has_own_pace and not options.unstreamed,
        slots=_vllm_slots(engine.scheduler),
        admission_limit=_vllm_admission_limit(engine),
    )


def _vllm_slots(scheduler: Any) -> int:
    sequences = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)  # The first is from 0.31.
    return int(min(sequences, scheduler.max_num_scheduled_tokens // (1 + scheduler.num_spec_tokens)))


def _vllm_admission_limit(engine: Any) -> float:
    """`--max-num-queued-reqs`, from 0.29, counts the running requests too, over all data-parallel ranks."""
    limit = getattr(engine.vllm_config.scheduler_config, "max_num_queued_reqs", None)
    return math.inf if limit is None else float(limit) / int(os.environ.get(RANKS_VARIABLE, 1))


def _check_vllm(engine: Any, options: Options) -> "VllmLoop":
    config = engine.vllm_config
    capacity = Capacity(
        slots=_vllm_slots(engine.scheduler),
        kv_tokens=int(config.cache_config.kv_cache_size_tokens),  # Blocks times their size is wrong for a hybrid model.
        admission_limit=_vllm_admission_limit(engine),
        lora_slots=config.lora_config.max_loras if config.lora_config else math.inf,
    )
    require_attributes(
        import_module("vllm.v1.request").Request,
        *("sampling_params", "max_tokens", "lora_request", "is_finished", "arrival_time"),
        *("num_output_tokens", "num_output_placeholders", "is_prefill_chunk"),
    )
    require_attributes(import_module("vllm.sampling_params").SamplingParams, "output_kind", "extra_args")
    require_attributes(type(engine), "_process_engine_step")
    require_attributes(type(engine.scheduler), "has_requests")
    loop = VllmLoop(options, capacity)
    loop.wait_s(loop.load_of(engine))
    _wait_for_input(engine.input_queue, 0)
    return loop


class VllmLoop(PacedLoop):
    """Stands between the engine's busy loop and its step."""

    _has_rested = False

    def wish_of(self, request: Any) -> Wish:
        sampling = request.sampling_params
        if sampling is None:
            return Wish(streamed=False, fields={})
        return Wish(sampling.output_kind.name == "DELTA", sampling.extra_args or {}, request.max_tokens)

    def tokens_made(self, request: Any) -> int:
        return int(request.num_output_tokens)

    def age_s(self, request: Any) -> float:
        return float(time.time() - request.arrival_time)  # The API server sets it, before it tokenizes.

    def is_finished(self, request: Any) -> bool:
        return bool(request.is_finished())

    def is_in_step(self, request: Any) -> bool:
        return bool(request.num_output_placeholders)

    def load_of(self, engine: Any) -> Load:
        scheduler = engine.scheduler
        decoding: list[Any] = []
        prompting: list[Any] = []
        for request in scheduler.running:
            (prompting if request.is_prefill_chunk or not request.num_output_tokens else decoding).append(request)
        # A session that waits for its client's next input counts as waiting, though it needs no step.
        waiting = scheduler.get_request_counts()[1] - getattr(scheduler, "num_waiting_for_streaming_input", 0)
        # A prompt whose last step is in flight has been served.
        unfinished = sum(each.is_prefill_chunk or not each.num_output_placeholders for each in prompting)
        with_lora = scheduler.running if engine.vllm_config.lora_config else ()
        return Load(
            decoding=decoding,
            prompting=prompting,
            unserved=waiting + unfinished,
            kv_usage=scheduler.kv_cache_manager.usage,
            steps_in_flight=len(engine.batch_queue or ()),
            adapters=len({each.lora_request.lora_int_id for each in with_lora if each.lora_request}),
            draining=not engine.is_running() or engine.is_scheduler_paused(),
        )

    def turn(self, engine: Any, step: Callable[[], bool]) -> bool:
        """One turn of the busy loop: a step, the delivery of a step in flight, or a rest."""
        in_flight, wait_s = 0, 0.0
        if not self.obstacle:
            try:
                load = self.load_of(engine)
                in_flight, wait_s = load.steps_in_flight, self.wait_s(load)
                if wait_s and not in_flight:
                    self._rest(engine, wait_s)
                    return False
            except Exception:
                self.fail()
                wait_s = 0.0
        began_s = self.clock()
        executed = _deliver_only(engine, step) if wait_s else step()
        self.stepped(self.clock() - began_s, delivered=len(getattr(engine, "batch_queue", None) or ()) <= in_flight)
        return executed

    def _rest(self, engine: Any, seconds: float) -> None:
        began_s = self.clock()
        if not self._has_rested:
            self._has_rested = True
            executor, nodes = engine.model_executor, engine.vllm_config.parallel_config.nnodes
            if type(executor).__name__ == "MultiprocExecutor" and nodes == 1:  # so the workers can import this file
                executor.collective_rpc(_spin_briefly)
                return
        _wait_for_input(engine.input_queue, seconds)
        self.paused_s += self.clock() - began_s


def _wait_for_input(inputs: Any, seconds: float) -> None:
    with inputs.not_empty:  # What arrives stays on the queue, for the busy loop to take.
        if not inputs.queue:
            inputs.not_empty.wait(seconds)


def _deliver_only(engine: Any, step: Callable[[], bool]) -> bool:
    """An engine whose scheduler has no requests hands out the step in flight, and starts no other."""
    engine.scheduler.has_requests = lambda: False
    try:
        return step()
    finally:
        del engine.scheduler.has_requests


def _spin_briefly(_worker: Any) -> None:
    """Runs in each worker process. Workers busy-wait for 1 s after each message, which would burn a core in rests."""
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
