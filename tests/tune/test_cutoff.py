import pytest

from perwatt.analysis.summary import summarize
from perwatt.records.metric import ENERGY
from perwatt.records.run import Progress
from perwatt.tune.limits import limits_of
from perwatt.tune.search.cutoff import hopeless
from tests.tune.scripted_rig import ScriptedRig, study_of

STUDY = study_of({})
BASELINE = summarize(ScriptedRig(dict, requests=100).run(STUDY.load))  # 60 s, 1,000 tokens/s, TTFT 0.2 s


def cut(elapsed_s, share_done, *, waits=(), failed=0, tokens_per_s=1000):
    progress = Progress(
        elapsed_s=elapsed_s,
        share_done=share_done,
        requests_ok=50,
        requests_failed=failed,
        output_tokens=tokens_per_s * elapsed_s,
        ttft_s={"main": [*waits, *[0.2] * (50 - len(waits))]},
    )
    return hopeless(progress, BASELINE, limits_of(STUDY), ENERGY)


@pytest.mark.parametrize(
    "so_far", [{"waits": [1.0] * 10}, {"failed": 20}, {"tokens_per_s": 400}], ids=lambda so_far: next(iter(so_far))
)
def test_a_hopeless_run_is_cut_only_while_there_is_time_to_save(so_far):
    assert cut(30, 0.5, **so_far)
    assert not cut(5, 5 / 60, **so_far) and not cut(55, 55 / 60, **so_far)


def test_four_long_waits_in_a_hundred_do_not_settle_a_p95():
    assert not cut(30, 0.5, waits=[9.0] * 4)


def test_a_run_just_past_its_limits_goes_on():
    assert not cut(30, 0.5, waits=[0.3] * 50, tokens_per_s=800)


def test_a_run_of_fixed_requests_is_cut_once_it_has_taken_far_longer_than_the_baselines():
    assert not cut(120, 0.99) and cut(150, 0.99)
