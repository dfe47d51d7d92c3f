"""The V1 scheduler of vLLM (`v1/core/sched/scheduler.py`), with no clock.

`plan` forms the next step and says how often it would repeat unchanged; `advance` carries out so many of them.
"""

import heapq
import math

import numpy as np
from msgspec import Struct

from perwatt.sim.blocks import BlockPool
from perwatt.sim.cache_size import CacheSize
from perwatt.sim.decode_group import DecodeGroup
from perwatt.sim.draft_group import DraftGroup
from perwatt.sim.sequence import Sequence

# Repeated steps are all timed as their middle one, so keep the growth of the context among them small.
MAX_REPEATS = 96
MAX_REPEATED_PROMPT_TOKENS = 4096


class SchedulerConfig(Struct, frozen=True, kw_only=True):
    batched_tokens: int
    sequences: int
    cache: CacheSize
    long_prefill: int = 0
    lone_exempt: bool = True  # from `long_prefill`, when it is the only request; since vLLM 0.31
    priority: bool = False
    chunked: bool = True
    caching: bool = True
    draft_tokens: int = 0
    drafts_by_batch: tuple[tuple[int, int], ...] = ()  # from each batch size on, the draft length; in rising order
    admission_limit: float = math.inf  # Pacing lets go well below it. Refusals past it are not simulated.


class Scheduler:
    def __init__(self, config: SchedulerConfig, seed: int = 0) -> None:
        self._config, self.admission_limit = config, config.admission_limit
        self.drafts = config.draft_tokens  # of each sequence in the planned step
        self.slots = min(config.sequences, max(1, config.batched_tokens // (1 + self.drafts)))
        self.group = DraftGroup(self.drafts, np.random.default_rng(seed)) if self.drafts else DecodeGroup()
        self._prefilling: dict[Sequence, None] = {}
        self.pool = BlockPool(config.cache, caching=config.caching)
        self.waiting: list[tuple[int, int, Sequence]] = []
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.chunks: list[tuple[Sequence, int]] = []  # the prompt tokens of the planned step
        self.decodes = 0
        self.decodes_by_class: dict[str, int] = {}
        self.prompt_tokens = self.output_tokens = self.finished = self.preemptions = 0
        self.draft_tokens = self.accepted_tokens = 0

    def add(self, sequence: Sequence) -> None:
        heapq.heappush(self.waiting, (sequence.priority if self._config.priority else 0, sequence.number, sequence))

    def produced(self, sequence: Sequence) -> int:
        return sequence.produced + (self.group.gained(sequence) if sequence.group_entry else 0)

    def plan(self) -> int:
        """Returns how many such steps can follow each other, if nothing arrives; 0 when there is no work."""
        preemptions = self.preemptions
        if self._config.drafts_by_batch:
            self._choose_drafts()
        while (growth := self.group.blocks_needed(1)) > self.pool.free:
            self._preempt()
        config, self.chunks = self._config, []
        # vLLM serves the running in order of admission. Each was admitted with budget left over by those before it,
        # so to serve the decodes first gives the same step.
        budget = config.batched_tokens - self.decodes * (1 + self.drafts)
        exempt = config.lone_exempt and (len(self.running) + len(self.waiting) == 1 or not config.chunked)
        most = config.batched_tokens if exempt else config.long_prefill or config.batched_tokens
        for sequence in self._prefilling:
            budget -= self._add_chunk(sequence, min(most, budget))
        if self.preemptions > preemptions:
            return 1 if self.running else self.plan()
        while self.waiting and budget > 0 and len(self.running) < self.slots:
            sequence = self.waiting[0][2]
            if not self.pool.admit(sequence, growth, math.inf if config.chunked else budget):
                break  # a head that does not fit blocks the rest
            heapq.heappop(self.waiting)
            self.running[sequence] = self._prefilling[sequence] = None
            budget -= self._add_chunk(sequence, min(most, budget))
        return self._repeats() if self.running else 0

    def work(self, steps: int) -> tuple[int, float, int, int, float]:
        """The work of the middle one of the planned steps, in the form that `StepModel.cost` takes."""
        ahead = (steps - 1) / 2
        context, tokens, pairs = self.group.context_after(ahead) + self.decodes, 0, 0.0
        for sequence, chunk in self.chunks:
            tokens += chunk
            pairs += chunk * (sequence.computed + chunk * (ahead + 0.5))
        return self.decodes, context, len(self.chunks), tokens, pairs

    def advance(self, steps: int) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences that made their first token, and those that made their last."""
        group, started = self.group, []
        self.pool.take(group.blocks_needed(steps))
        gained = group.advance(steps)
        self.output_tokens += gained
        self.draft_tokens += steps * group.size * self.drafts
        self.accepted_tokens += gained - steps * group.size
        for sequence in (ended := group.ended()):
            group.leave(sequence)
            self._count_decoding(sequence, -1)
        for sequence, chunk in self.chunks:
            sequence.computed += chunk * steps
            if sequence.computed < sequence.prompt_tokens + sequence.produced:
                continue
            del self._prefilling[sequence]
            if not sequence.produced:
                started.append(sequence)
                self.prompt_tokens += sequence.prompt_tokens
            sequence.produced += 1
            self.output_tokens += 1
            if sequence.produced == sequence.output_tokens:
                ended.append(sequence)
            else:
                group.join(sequence)
                self._count_decoding(sequence, 1)
        for sequence in ended:
            del self.running[sequence]
            self.pool.release(sequence, returning=False)
        self.finished += len(ended)
        return started, ended

    def _add_chunk(self, sequence: Sequence, most: int) -> int:
        chunk = min(sequence.prompt_tokens + sequence.produced - sequence.computed, most)
        if chunk <= 0:
            return 0
        self.chunks.append((sequence, chunk))
        if sequence.segments:  # blocks are cached as they are scheduled, so one step's prompts can share them
            self.pool.publish(sequence, sequence.computed + chunk)
        return chunk

    def _choose_drafts(self) -> None:
        """When the batch's size calls for another draft length, every sequence draws its remaining steps again."""
        drafts, group = self.drafts, self.group
        for first, length in self._config.drafts_by_batch:
            if len(self.running) >= first:
                drafts = length
        if drafts != self.drafts and isinstance(group, DraftGroup):
            self.drafts = group.drafts = drafts
            for sequence in self.running:
                if sequence.group_entry:
                    group.leave(sequence)
                    group.join(sequence)

    def _count_decoding(self, sequence: Sequence, change: int) -> None:
        self.decodes += change
        self.decodes_by_class[sequence.class_name] = self.decodes_by_class.get(sequence.class_name, 0) + change

    def _repeats(self) -> int:
        steps = MAX_REPEATS
        for sequence, chunk in self.chunks:
            left = sequence.prompt_tokens + sequence.produced - sequence.computed
            if left < 2 * chunk or sequence.published < len(sequence.segments):
                return 1
            steps = min(steps, left // chunk, max(1, MAX_REPEATED_PROMPT_TOKENS // chunk))
        if self.decodes:
            steps = min(steps, self.group.steps_to_first_end())
        while steps > 1 and (needed := self.group.blocks_needed(steps)) > self.pool.free:
            steps = max(1, steps * self.pool.free // needed)
        return steps

    def _preempt(self) -> None:
        """The victim loses its blocks, goes back to the queue, and later computes all its tokens again."""
        if self._config.priority:
            victim = max(self.running, key=lambda sequence: (sequence.priority, sequence.number))
        else:
            victim = next(reversed(self.running))
        del self.running[victim]
        if victim.group_entry:
            self.group.leave(victim)
            self._count_decoding(victim, -1)
        else:
            del self._prefilling[victim]
        self.pool.release(victim, returning=True)
        self.preemptions += 1
        self.add(victim)
