"""The scheduler skips steps and moves sequences in bulk. A plain one, a step and a request at a time, must agree."""

from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from perwatt.sim.cache_size import CacheSize
from perwatt.sim.scheduler import Scheduler, SchedulerConfig
from perwatt.sim.sequence import Sequence, blocks_for, segments_of


@dataclass(eq=False)
class Plain:
    number: int
    length: int
    end: int
    priority: int
    computed: int = 0
    blocks: int = 0


def plain_finish_steps(rules, requests):
    """vLLM's loop, without a prefix cache."""

    def rank(request):
        return request.priority if rules.priority else 0, request.number

    waiting = [Plain(i, prompt, prompt + output, priority) for i, (prompt, output, priority) in enumerate(requests)]
    running, finished, step = [], {}, 0
    while waiting or running:
        preempted = False
        while sum(max(r.blocks, blocks_for(r.length)) for r in running) > rules.cache.blocks:
            victim = max(running, key=rank) if rules.priority else running[-1]
            running.remove(victim)
            victim.computed = victim.blocks = 0
            waiting.append(victim)
            preempted = True
        waiting.sort(key=rank)
        budget, step = rules.batched_tokens, step + 1
        most = 0 if rules.lone_exempt and len(running) + len(waiting) == 1 else rules.long_prefill
        for request in [*running, *waiting]:
            if request not in running:
                fits = sum(blocks_for(r.length) for r in [*running, request]) <= rules.cache.blocks
                if preempted or not budget or len(running) == rules.sequences or not fits:
                    break
                running.append(waiting.pop(0))
            tokens = min(request.length - request.computed, most or budget, budget)
            request.computed += tokens
            budget -= tokens
        for request in list(running):
            request.length += request.computed == request.length
            if request.length == request.end:
                running.remove(request)
                finished[request.number] = step
    return finished


def finish_steps(scheduler, sequences, check=lambda: None):
    for sequence in sequences:
        scheduler.add(sequence)
    finished, step = {}, 0
    while steps := scheduler.plan():
        step += steps
        finished |= {sequence.number: step for sequence in scheduler.advance(steps)[1]}
        check()
    return finished


requests = st.lists(st.tuples(st.integers(1, 200), st.integers(1, 100), st.integers(-1, 1)), min_size=1, max_size=14)


def rules(**fixed):
    drawn = {
        "batched_tokens": st.integers(8, 300),
        "sequences": st.integers(1, 8),
        "cache": st.builds(CacheSize, blocks=st.integers(20, 45)),
        "long_prefill": st.sampled_from([0, 0, 7, 64]),
        "lone_exempt": st.booleans(),
        "priority": st.booleans(),
    }
    return st.builds(SchedulerConfig, **(drawn | fixed))


@settings(max_examples=100)
@given(rules(caching=st.just(False)), requests)
def test_each_request_ends_on_the_step_that_a_plain_scheduler_gives(rules, requests):
    sequences = [Sequence(i, *request) for i, request in enumerate(requests)]
    assert finish_steps(Scheduler(rules), sequences) == plain_finish_steps(rules, requests)


@settings(max_examples=100)
@given(rules(caching=st.booleans(), draft_tokens=st.sampled_from([0, 3])), requests, st.randoms(use_true_random=False))
def test_tokens_and_blocks_are_conserved_and_every_request_ends(rules, requests, random):
    if rules.draft_tokens and random.random() < 0.5:
        rules = replace(rules, drafts_by_batch=((1, 3), (3, 1), (5, 0)))
    if random.random() < 0.5:  # with sliding layers and recurrent ones
        rules = replace(
            rules, cache=CacheSize(blocks=rules.cache.blocks + 15, window=48, window_ratio=4, state_blocks=3)
        )
    scheduler, sequences = Scheduler(rules), []
    for i, (prompt, output, priority) in enumerate(requests):
        named = tuple((random.choice("ab"), 40) for _ in range(random.randint(0, (prompt + output) // 40)))
        acceptance = random.choice([0, 0.6, 1])
        sequences.append(Sequence(i, prompt, output, priority, acceptance=acceptance, segments=segments_of(named)))

    def check():
        shared = {segment for sequence in scheduler.running for segment in sequence.shared}
        held = sum(end - start for _, start, end in shared)
        for sequence in scheduler.running:
            length = sequence.prompt_tokens + scheduler.produced(sequence) - bool(sequence.group_entry)
            held += sequence.side_blocks + blocks_for(length) - sum(end - start for _, start, end in sequence.shared)
        assert held + scheduler.pool.free == rules.cache.blocks
        assert scheduler.pool.free >= 0
        assert scheduler.output_tokens == sum(map(scheduler.produced, sequences))

    assert len(finish_steps(scheduler, sequences, check)) == len(requests)
    assert scheduler.pool.free == rules.cache.blocks
    assert [sequence.produced for sequence in sequences] == [output for _, output, _ in requests]
    assert scheduler.prompt_tokens == sum(prompt for prompt, _, _ in requests)


def one_by_one(blocks, *prompts):
    scheduler = Scheduler(SchedulerConfig(batched_tokens=4096, sequences=1, cache=CacheSize(blocks=blocks)))
    sequences = [
        Sequence(i, sum(tokens for _, tokens in named) + 10, 1, segments=segments_of(named))
        for i, named in enumerate(prompts)
    ]
    finish_steps(scheduler, sequences)
    return [sequence.cached_tokens for sequence in sequences]


def test_a_prefix_hits_in_whole_blocks_and_only_from_its_start():
    a, b, c = ("a", 100), ("b", 100), ("c", 100)
    assert one_by_one(100, (a, b), (a, b), (a, c), (c, b)) == [0, 192, 96, 0]


def test_a_cached_text_loses_its_end_first():
    # The second prompt takes 11 of the 16 blocks: the 6 that hold nothing to reuse, then the first one's last 5.
    assert one_by_one(16, (("a", 160),), (("b", 160),), (("a", 160),)) == [0, 0, 80]


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it_whole():
    scheduler = Scheduler(SchedulerConfig(batched_tokens=100, sequences=8, cache=CacheSize(blocks=99), chunked=False))
    assert finish_steps(scheduler, [Sequence(i, 60, 1) for i in range(3)]) == {0: 1, 1: 2, 2: 3}


def test_speculation_ends_a_request_in_fewer_steps():
    scheduler = Scheduler(SchedulerConfig(batched_tokens=100, sequences=8, cache=CacheSize(blocks=99), draft_tokens=2))
    assert finish_steps(scheduler, [Sequence(0, 10, 101, acceptance=1), Sequence(1, 10, 101)]) == {0: 35, 1: 101}
