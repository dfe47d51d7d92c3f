"""How much of a workload's prompts a prefix cache could hold."""

from itertools import chain, islice

from perwatt.records.load import Load
from perwatt.workload.lengths import conversations

SAMPLED_REQUESTS = 2000


def repeated_share(load: Load, counts: dict[str, int]) -> float | None:
    """Of the tokens in each class's first so many prompts, those that an earlier prompt began with.

    None for real text, whose sharing only a server knows.
    """
    repeated = total = 0.0
    for name, count in counts.items():
        if load.classes[name].prompts:
            return None
        seen: set[int] = set()
        weight = max(count / SAMPLED_REQUESTS, 1)
        requests = chain.from_iterable(conversations(name, load.classes[name], load.seed))
        for request in islice(requests, min(count, SAMPLED_REQUESTS)):
            key, total = 0, total + weight * request.prompt_tokens
            for block, tokens in request.blocks:
                if (key := hash((key, block))) in seen:
                    repeated += weight * tokens
                seen.add(key)
    return repeated / total if total else None
