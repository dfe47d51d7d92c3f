import re

from perwatt.analysis.output_checks import judge_output
from perwatt.records.load import RequestClass
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study, Target
from perwatt.tune.gate import gate_notes, sample_output
from perwatt.tune.result import _unchecked_text
from tests.analysis.texts import LOOP, prose


class Writer:
    """A rig whose model writes a word a token, stops by itself after 50, and sees only its last `memory` words."""

    def __init__(self, context=None, loops_after=None, memory=10**9):
        self.facts = RigFacts(engine="vllm", context_tokens=context)
        self.loops_after, self.memory, self.asked = loops_after, memory, []

    def generate(self, conversations, fields):
        self.asked += [(messages[-1]["content"], fields) for messages in conversations]
        return [self._reply(messages[-1]["content"], fields) for messages in conversations]

    def _reply(self, prompt, fields):
        if "locker" in prompt:
            return " ".join(re.findall(r"\d{5}", " ".join(prompt.split()[-self.memory :]))) or "No idea."
        length = fields["max_tokens"] if fields.get("ignore_eos") else min(50, fields["max_tokens"])
        return " ".join((prose(len(prompt), self.loops_after or length) + " " + 3 * LOOP).split()[:length])


def study(**main):
    return Study(engine=Target(url="http://127.0.0.1:1"), workload={"main": RequestClass(**main)})


def test_a_fault_that_a_short_check_would_pass_is_caught():
    baseline = sample_output(Writer(), study())
    assert judge_output(None, baseline) is None
    assert "loop" in judge_output(baseline, sample_output(Writer(loops_after=500), study()))


def test_recall_is_tried_at_the_workloads_own_length():
    long = study(prompt_tokens=30_000)
    baseline = sample_output(Writer(), long)
    assert "recalled" in judge_output(baseline, sample_output(Writer(memory=8000), long))


def test_every_request_fits_the_context():
    rig = Writer(context=2048)
    sample_output(rig, study(prompt_tokens=30_000))
    assert max(len(prompt) / 4 + fields["max_tokens"] for prompt, fields in rig.asked) <= 2048


def test_the_users_own_prompts_are_written_on_for_a_thousand_tokens(tmp_path):
    (tmp_path / "p.txt").write_text("Describe our product.\n" + "word " * 5000 + "\n")
    rig = Writer(context=2048)
    sample_output(rig, study(prompts=str(tmp_path / "p.txt")))
    assert any(
        prompt == "Describe our product." and fields.get("min_tokens", 0) >= 1000 for prompt, fields in rig.asked
    )
    assert not any(prompt.startswith("word") for prompt, _ in rig.asked)


def test_a_simulated_rig_says_that_no_text_was_checked():
    facts = RigFacts(engine="vllm", makes_text=False)
    assert gate_notes({"engine.kv-cache-dtype": "fp8"}, facts)[0].code == "text-unchecked"
    assert gate_notes({"gpu.clock": 900}, facts) == []


def test_unchecked_text_is_a_warning_only_for_a_knob_of_the_recipe():
    kept, dropped = {"engine.quantization": "fp8"}, {"engine.kv-cache-dtype": "fp8"}
    notes = _unchecked_text([kept, dropped], kept, RigFacts(engine="vllm", makes_text=False))
    assert [note.importance for note in notes] == ["warning", "detail"]
