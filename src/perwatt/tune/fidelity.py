"""The fidelity gate: does a setting that changes the arithmetic still give the baseline's next-token distribution?

The baseline writes greedy replies. A trial then writes the same replies, and wherever it picks another token, it is
asked again from just after the baseline's. So each comparison is on the same context, and comes from real decode steps,
with the cache and the drafts that the trial would serve with.
"""

import math
from typing import NamedTuple

from perwatt.analysis.divergence import kl_divergence
from perwatt.engines.defaults import changed_flags
from perwatt.records.fidelity import Continuation, Fidelity
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings
from perwatt.records.study import Study
from perwatt.rigs.protocol import Rig
from perwatt.workload.natural import task
from perwatt.workload.prompts import read_prompts

# Of the KL above the baseline's own. Published 8-bit models stay under the first, and broken ones are past the second.
CLOSE_KL, FAR_KL = 0.03, 0.1
GPU_REPLIES, CPU_REPLIES = (64, 320), (8, 96)  # how many, and of how many tokens at most
LONGEST_PROMPT = 1024  # tokens. A prompt is read again after each disagreement.
FEWEST_TOKENS = 100  # Fewer comparisons are no measurement.
USUAL_RUN = 16  # tokens that a trial is first asked for. What it writes after a disagreement is wasted.
# A setting of one of these flags holds the weights or the cache in another precision, or may.
_PRECISION_FLAGS = """cache-type-k cache-type-v dtype hf-file hf-repo kv-cache-dtype mamba-cache-dtype
    mamba-ssm-cache-dtype mamba-ssm-dtype model model-path quantization quantization-config torchao-config"""


class Reference(NamedTuple):
    """It is kept in memory only: it is megabytes long, and holds the user's prompts."""

    replies: list[Continuation]
    own_kl: float


def write_reference(rig: Rig, study: Study) -> Reference | None:
    """With the baseline in force. None where the engine gives no logprobs."""
    count, tokens = GPU_REPLIES if rig.facts.on_gpu else CPU_REPLIES
    context = rig.facts.context_tokens or math.inf
    tokens = int(min(tokens, context / 2))
    room = min(LONGEST_PROMPT, (context - tokens) / 2)  # A prompt's count is a guess.
    files = [read_prompts(request_class.prompts) for request_class in study.workload.values() if request_class.prompts]
    prompts = [
        prompt.messages
        for file in files
        for prompt in [each for each in file if each.tokens <= room and _is_text(each.messages)][: count // len(files)]
    ]
    prompts += [[{"role": "user", "content": task(f"fidelity/{n}")}] for n in range(count - len(prompts))]
    replies = rig.continuations(prompts, [tokens] * count)
    again = compare(rig, Reference(replies, 0.0)) if replies else None
    return Reference(replies, again.kl) if replies and again else None


def compare(rig: Rig, reference: Reference) -> Fidelity | None:
    """With a trial in force. None where the engine gives no logprobs, or too few."""
    replies, total_kl, agreed, compared = reference.replies, 0.0, 0, 0
    done = {number: 0 for number, reply in enumerate(replies) if reply.tokens}  # tokens, of the unfinished replies
    whole = sum(len(reply.tokens) for reply in replies)
    # Once the sum is past what all the tokens together may have, the rest can't change the verdict.
    while done and total_kl < (FAR_KL + reference.own_kl) * whole:
        run = math.ceil((agreed + USUAL_RUN) / (compared - agreed + 1))
        prompts = [replies[number].prompt + replies[number].tokens[:at] for number, at in done.items()]
        written = rig.continuations(prompts, [min(run, len(replies[n].tokens) - at) for n, at in done.items()])
        if written is None:
            return None
        for (number, at), trial in zip(list(done.items()), written, strict=True):
            base, followed = replies[number], 0
            for wanted, ours, token, theirs in zip(
                base.tokens[at:], base.logprobs[at:], trial.tokens, trial.logprobs, strict=False
            ):
                followed += 1
                if ours and theirs:
                    total_kl += kl_divergence(ours, theirs)
                    agreed, compared = agreed + (token == wanted), compared + 1
                if token != wanted:
                    break
            done[number] += max(1, followed)
            if done[number] >= len(base.tokens):
                del done[number]
    if not compared or not math.isfinite(total_kl) or (compared < FEWEST_TOKENS and not done):
        return None
    return Fidelity(
        kl=total_kl / compared, top1_agreement=agreed / compared, tokens=compared, baseline_kl=reference.own_kl
    )


def judge_fidelity(found: Fidelity | None, settings: Settings, facts: RigFacts, *, named: bool) -> str | None:
    """Why these settings may not win. Where the user `named` the knobs, a doubtful divergence is theirs to judge."""
    if found is None:
        if changes_precision(settings, facts):
            return "It changes the precision, and the engine gave no logprobs to show how far the output moved."
        return None
    if excess_kl(found) >= FAR_KL:
        return f"Its output is far from the baseline's: {fidelity_text(found)}."
    if excess_kl(found) > CLOSE_KL and not named:
        return (
            f"Its output moved from the baseline's: {fidelity_text(found)}. If it passes an evaluation on your own "
            "tasks, name it with --knob."
        )
    return None


def changes_precision(settings: Settings, facts: RigFacts) -> bool:
    return any(flag.partition(".")[0] in _PRECISION_FLAGS.split() for flag in changed_flags(settings, facts))


def excess_kl(found: Fidelity) -> float:
    return found.kl - found.baseline_kl


def fidelity_text(found: Fidelity) -> str:
    return (
        f"a KL divergence of {found.kl:.4f} (the baseline against itself: {found.baseline_kl:.4f}), and the same top "
        f"token at {found.top1_agreement:.1%} of {found.tokens:,} tokens"
    )


def _is_text(messages: list[dict[str, object]]) -> bool:
    return all(isinstance(message.get("content"), str) for message in messages)
