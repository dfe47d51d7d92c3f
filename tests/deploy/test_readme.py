from msgspec.structs import replace

from perwatt.deploy.deployment import deployment_of
from perwatt.deploy.write.readme import readme
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Target
from perwatt.records.summary import RequestCounts
from tests.report.samples import spread, trial


def deployed(settings):
    return deployment_of(Target(command=("vllm", "serve", "m")), RigFacts(engine="vllm"), settings)


def four_requests_a_second(mean_reply_s):
    """A minute of them. Those that arrived within a reply's time of its end are unfinished."""
    unfinished = 4 * mean_reply_s
    requests = RequestCounts(sent=240, ok=240 - unfinished, failed=0, unfinished=unfinished)
    return replace(trial({}).summary, requests=requests, e2e_s=spread(2 * mean_reply_s))


def test_requests_in_flight_count_those_that_the_window_cut_off():
    text = readme(deployed({"pace.tpot": "20ms"}), [], four_requests_a_second(1), four_requests_a_second(5))
    (line,) = (line for line in text.splitlines() if "requests are in flight" in line)
    assert "4.00" in line and "20.0" in line  # Little's law


def test_a_recipe_with_no_pace_and_no_steps_needs_no_readme():
    assert readme(deployed({"engine.max-num-seqs": 8}), [], None, None) is None


def test_figures_that_fell_are_not_said_to_rise():
    text = readme(deployed({"pace.tpot": "7ms"}), [], four_requests_a_second(3), four_requests_a_second(2))
    assert "More requests" not in text and "takes longer" not in text and "GPU utilisation falls" in text


def test_it_says_which_requests_are_paced():
    assert "is for streamed requests" in readme(deployed({"pace.tpot": "7ms"}), [], None, None)
    text = readme(deployed({"pace.tpot": "7ms", "pace.unstreamed": True}), [], None, None)
    assert "tool calls are paced too" in text and "is for streamed requests" not in text


def test_a_draft_head_has_a_step_and_ngram_lookup_has_none():
    head = {"engine.speculative-config": {"method": "eagle3", "model": "org/head", "num_speculative_tokens": 3}}
    assert "1. Make sure that the engine can load" in readme(deployed(head), ["Apply it."], None, None)
    assert readme(deployed({"engine.speculative-config": {"method": "ngram"}}), [], None, None) is None
