import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from perwatt.analysis.divergence import kl_divergence
from perwatt.host.files import read_json
from perwatt.records.fidelity import Continuation
from perwatt.records.rig_facts import RigFacts
from perwatt.records.run import Run
from perwatt.tune.fidelity import compare, write_reference
from tests.tune.scripted_rig import FACTS, ScriptedRig, study_of, tune

FP8 = "engine.quantization"


def logprobs_of(logits, top=None):
    total = math.log(sum(map(math.exp, logits)))
    return dict(sorted(((i, logit - total) for i, logit in enumerate(logits)), key=lambda pair: -pair[1])[:top])


def true_kl(p, q):
    return sum(math.exp(p[token]) * (p[token] - q[token]) for token in p)


logits = st.lists(st.floats(-4, 4), min_size=8, max_size=8)


@given(logits, logits, st.integers(1, 8))
def test_the_divergence_is_exact_on_whole_lists_and_never_more_on_their_tops(ours, theirs, top):
    whole = true_kl(logprobs_of(ours), logprobs_of(theirs))
    assert kl_divergence(logprobs_of(ours), logprobs_of(theirs)) == pytest.approx(whole, abs=1e-6)
    assert 0 <= kl_divergence(logprobs_of(ours, top), logprobs_of(theirs, top)) <= whole + 1e-6


class Model:
    """Its next token depends on all the tokens before, so one wrong token in a context shows."""

    facts = RigFacts(engine="vllm")

    def __init__(self, noise=0.0):
        self.noise, self.written = noise, 0

    def next_logprobs(self, context):
        draw = random.Random(hash(tuple(context)))
        return logprobs_of([draw.gauss(0, 2) + self.noise * draw.gauss(0, 1) for _ in range(6)])

    def continuations(self, prompts, tokens):
        replies = []
        for prompt, count in zip(prompts, tokens, strict=True):
            reply = Continuation(prompt if isinstance(prompt[0], int) else [*prompt[0]["content"].encode()], [], [])
            for _ in range(count):
                reply.logprobs.append(self.next_logprobs(reply.prompt + reply.tokens))
                reply.tokens.append(next(iter(reply.logprobs[-1])))
            replies.append(reply)
            self.written += count
        return replies


def test_a_trial_is_scored_on_the_baselines_own_contexts_at_little_extra_cost():
    reference, trial = write_reference(Model(), study_of({})), Model(noise=0.3)
    found = compare(trial, reference)
    pairs = [
        (ours, trial.next_logprobs(reply.prompt + reply.tokens[:at]))
        for reply in reference.replies
        for at, ours in enumerate(reply.logprobs)
    ]
    assert (found.tokens, found.baseline_kl) == (len(pairs), 0)
    assert found.kl == pytest.approx(sum(true_kl(*pair) for pair in pairs) / len(pairs), abs=1e-6)
    assert found.top1_agreement == sum(next(iter(p)) == next(iter(q)) for p, q in pairs) / len(pairs) < 0.97
    assert trial.written < 2 * len(pairs)


def test_a_broken_trial_is_given_up_early():
    reference = write_reference(Model(), study_of({}))
    assert compare(Model(noise=5), reference).tokens < 100


def tuned(tmp_path, knob, value, kl, **fields):
    rig = ScriptedRig(lambda settings: {"energy": 0.2, "kl": kl} if settings else {})
    result = tune(study_of({knob: [value]}, **fields), rig, tmp_path)
    return result, next(trial for trial in result.trials if trial.settings), {note.code for note in result.note_details}


@pytest.mark.parametrize(("kl", "note"), [(0.01, "fidelity-close"), (0.06, "fidelity-doubtful")])
def test_a_named_precision_wins_with_its_divergence_shown(tmp_path, kl, note):
    result, _, notes = tuned(tmp_path, FP8, "fp8", kl)
    assert result.best.fidelity.kl == pytest.approx(kl, rel=0.01)
    assert note in notes


@pytest.mark.parametrize(
    ("kl", "fields", "reason"),
    [(0.2, {}, "far from the baseline's"), (0.06, {"quantize": True}, "evaluation"), (None, {}, "no logprobs")],
)
def test_lower_precision_does_not_win_if_the_output_moved_or_that_is_not_known(tmp_path, kl, fields, reason):
    result, trial, _ = tuned(tmp_path, FP8, "fp8", kl, **fields)
    assert (result.best.settings, trial.status) == ({}, "bad-output")
    assert reason in trial.reason


def test_other_settings_may_win_without_logprobs_and_the_answer_says_so(tmp_path):
    result, _, notes = tuned(tmp_path, "engine.attention-backend", "FLASHINFER", None)
    assert result.verdict == "improved"
    assert result.best.fidelity is None
    assert "fidelity-unmeasured" in notes


def test_speculation_is_judged_on_natural_text_on_both_sides(tmp_path):
    result, _, notes = tuned(tmp_path, "engine.speculative-config", {"method": "ngram", "num_speculative_tokens": 2}, 0)
    assert "speculation-on-built-in" in notes
    for trial in result.trials:
        assert read_json(tmp_path / trial.runs[0], Run).load.classes["main"].text == "natural"


def test_without_a_gpu_the_baseline_is_started_again_only_when_its_logprobs_are_needed(tmp_path):
    rig = ScriptedRig(lambda settings: {"energy": 0.2, "kl": 0.5} if settings else {}, facts=replace(FACTS, gpus=[]))
    result = tune(study_of({FP8: ["fp8"]}), rig, tmp_path)
    assert [trial.status for trial in result.trials] == ["ok", "bad-output"]
    assert rig.starts[:4] == [{}, {FP8: "fp8"}, {}, {FP8: "fp8"}]
