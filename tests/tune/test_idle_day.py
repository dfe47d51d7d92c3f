"""What the owner of a GPU that mostly idles is told, on the simulator."""

import pytest

from perwatt import api
from perwatt.report.headline import headlines

pytestmark = pytest.mark.slow
SWITCH = "env.CUDA_DISABLE_PERF_BOOST"


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """The answer at flat latency, and the one with the SLO that it offers."""
    folder = tmp_path_factory.mktemp("idle")
    # Lone requests for half an hour, an empty hour, and half an hour more.
    rows = [f"{start_s + 50 * n},500,100" for start_s in (0, 5400) for n in range(36)]
    (folder / "day.csv").write_text("\n".join(["time,input_length,output_length", *rows]))

    def tuned(name, slo):
        study = {
            "engine": {"simulate": "l40s", "model": "qwen3-8b"},
            "gpu_control": False,
            "workload": {"main": {"trace": str(folder / "day.csv"), "slo": slo}},
            "knobs": {SWITCH: [1]},
        }
        return api.tune(study, out=folder / name)

    flat = tuned("flat", {})
    return flat, tuned("offered", dict(pair.split("=") for pair in flat.offers[0].slo.split(",")))


def test_the_offer_of_the_idle_switch_counts_the_empty_hours(answers):
    flat, offered = answers
    (offer,) = flat.offers
    assert 0.5 * offered.gain.estimate < offer.gain <= offered.gain.estimate
    assert f"{offer.gain:.0%} less energy in all" in offer.text


def test_the_answer_says_whether_the_recipe_has_the_switch(answers):
    flat, offered = (next(note.text for note in each.note_details if note.code == "mostly-idle") for each in answers)
    assert "does not add" in flat and f"The recipe's {SWITCH}=1" in offered


def test_a_later_first_token_is_in_the_headline(answers):
    (replies,) = (each for each in headlines(answers[1]) if each.topic == "Replies")
    assert "start later" in replies.answer
