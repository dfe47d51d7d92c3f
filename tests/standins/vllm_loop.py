"""The busy loop of vLLM's engine core in virtual time, with the names that the pacing file reads."""

import math
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

from perwatt.pace.in_vllm import VllmLoop
from perwatt.pace.options import Options
from perwatt.pace.rule import Capacity


@dataclass(eq=False)
class Request:
    arrives_s: float
    tokens: int
    pace_ms: object = None
    streamed: bool = True
    prompt_tokens: int = 1000
    prompt_steps: int = 1
    tokens_per_step: object = 1  # a number, or a function that draws one
    tools: bool = False
    adapter: int = 0
    max_tokens: float = math.inf
    chunks: list = field(default_factory=list)  # the tokens of each step
    times_s: list = field(default_factory=list)  # of each token
    num_output_placeholders: int = 0
    is_prefill_chunk: bool = False

    def __post_init__(self):
        self.sampling_params = SimpleNamespace(
            output_kind=SimpleNamespace(name="DELTA" if self.streamed else "FINAL_ONLY"),
            extra_args={"perwatt_pace_ms": self.pace_ms, "perwatt_tools": self.tools},
        )
        self.lora_request = SimpleNamespace(lora_int_id=self.adapter) if self.adapter else None

    @property
    def num_output_tokens(self):
        return len(self.times_s)

    def is_finished(self):
        return self.num_output_tokens == self.tokens

    @property
    def tpot_s(self):
        return (self.times_s[-1] - self.times_s[0]) / (self.tokens - 1)


class Scheduler:
    def __init__(self):
        self.waiting, self.running = deque(), []
        self.kv_cache_manager = SimpleNamespace(usage=0.0)

    def has_requests(self):
        return bool(self.waiting or self.running)

    def get_request_counts(self):
        return len(self.running), len(self.waiting)


class Inputs(nullcontext):
    """The input queue and its condition."""

    def __init__(self, engine, requests):
        super().__init__()
        self.engine, self.not_empty = engine, self
        self.coming = deque(sorted(requests, key=lambda request: request.arrives_s))

    @property
    def next_s(self):
        return self.coming[0].arrives_s if self.coming else math.inf

    @property
    def queue(self):
        return self.next_s <= self.engine.now_s

    def wait(self, seconds):
        engine = self.engine
        began_s, engine.now_s = engine.now_s, min(engine.now_s + max(seconds, 1e-9), self.next_s)
        engine.rests.append((began_s, engine.now_s))


class Engine:
    def __init__(self, requests, *, step_s=0.005, prompt_s=0.02, slots=256, kv_tokens=10**6, overlap=False, **limits):
        self.now_s, self.steps, self.rests, self.most_kv_usage = 0.0, 0, [], 0.0
        self.scheduler, self.input_queue = Scheduler(), Inputs(self, requests)
        self.batch_queue = deque() if overlap else None
        self.model_executor = None
        self.vllm_config = SimpleNamespace(
            parallel_config=SimpleNamespace(nnodes=1), lora_config="lora_slots" in limits
        )
        self.shuts_down_s = self.pauses_s = math.inf
        self.capacity, self.refused, self.before_turn = Capacity(slots, kv_tokens, **limits), [], lambda: None
        self._step_s, self._prompt_s, self._slots, self._kv_tokens = step_s, prompt_s, slots, kv_tokens
        self._gpu_free_s = 0.0

    def is_running(self):
        return self.now_s < self.shuts_down_s

    def is_scheduler_paused(self):
        return self.now_s >= self.pauses_s

    def run(self, period_s, *, fixed=False, unstreamed=False):
        self.loop = VllmLoop(Options(period_s, fixed, unstreamed), self.capacity, lambda: self.now_s)
        while (busy := self.scheduler.has_requests() or self.batch_queue) or self.input_queue.coming:
            if not busy:
                self.now_s = max(self.now_s, self.input_queue.next_s)
            while self.input_queue.queue:
                has_room = sum(self.scheduler.get_request_counts()) < self.capacity.admission_limit
                (self.scheduler.waiting if has_room else self.refused).append(self.input_queue.coming.popleft())
            self.before_turn()
            self.loop.turn(self, self.step)
        return self

    def step(self):
        if self.batch_queue is None:
            self._deliver(*self._launch())
            return True
        if self.scheduler.has_requests():
            self.batch_queue.append(self._launch())
            if len(self.batch_queue) < 2:
                return True
        self._deliver(*self.batch_queue.popleft())
        return True

    def _launch(self):
        scheduler = self.scheduler
        while scheduler.waiting and len(scheduler.running) < self._slots:
            scheduler.running.append(scheduler.waiting.popleft())
        usage = sum(r.prompt_tokens + len(r.times_s) for r in scheduler.running) / self._kv_tokens
        scheduler.kv_cache_manager.usage, self.most_kv_usage = usage, max(usage, self.most_kv_usage)
        batch = [r for r in scheduler.running if r.num_output_tokens + r.num_output_placeholders < r.tokens]
        seconds = (self._step_s if batch else 0) + sum(self._prompt_s for r in batch if r.prompt_steps)
        self.steps += bool(batch)
        for request in batch:
            request.prompt_steps = max(0, request.prompt_steps - 1)
            request.is_prefill_chunk = request.prompt_steps > 0
            request.num_output_placeholders += not request.is_prefill_chunk
        self._gpu_free_s = max(self._gpu_free_s, self.now_s) + seconds
        return [request for request in batch if not request.is_prefill_chunk], self._gpu_free_s

    def _deliver(self, batch, ends_s):
        self.now_s = max(self.now_s, ends_s)
        for request in batch:
            request.num_output_placeholders -= 1
            usual = request.tokens_per_step
            made = (usual() if callable(usual) else usual) if request.times_s else 1
            request.chunks.append(made)
            request.times_s += [self.now_s] * min(made, request.tokens - len(request.times_s))
        self.scheduler.running = [r for r in self.scheduler.running if not r.is_finished()]
