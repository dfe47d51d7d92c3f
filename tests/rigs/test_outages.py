import pytest

from perwatt.records.errors import PerwattError
from perwatt.records.failure import Failure
from perwatt.records.load import RequestClass
from perwatt.records.run import RequestRecord, Run
from perwatt.records.study import Study, Target
from perwatt.rigs import guards, outages
from perwatt.rigs.choose import open_rig
from perwatt.rigs.outages import outage_in
from perwatt.tune.tuner import Tuner
from tests.standins.server import GENERATING, Fault, scripted

KNOB = "client.main.concurrency"
WORKLOAD = {"main": RequestClass(concurrency=2, prompt_tokens=20, output_tokens=4)}


def run_with(served, failed_at, error):
    def record(start, end, **fields):
        return RequestRecord(class_name="main", scheduled_s=start, sent_s=start, ended_s=end, **fields)

    stored = {"error": error.text, "error_kind": error.kind, "http_status": error.status}
    requests = [record(start, end, status="ok", last_token_s=end) for start, end in served]
    requests += [record(at - 0.01, at, status="failed", **stored) for at in failed_at]
    return Run(load=Study(engine=Target(), workload=WORKLOAD).load, window_start_s=0, window_end_s=9, requests=requests)


@pytest.mark.parametrize(
    ("served", "failed_at", "error", "outage"),
    [
        ([(0, 1), (8, 9)], [4], Failure("connect", None, "can't connect: Connection refused"), True),
        ([], [1, 2, 3], Failure.http(502, "Bad Gateway"), True),
        ([(0, 1)], [2, 3, 4], Failure("closed", None, "the connection was closed without a reply"), True),
        ([(0, 9)], [2, 3, 4], Failure.http(503, "too many requests"), False),
        ([(0, 9)], [4], Failure("connect", None, "can't connect: timed out"), False),
        ([(0, 1), (3, 4), (6, 7)], [2, 5, 8], Failure.http(502, "Bad Gateway"), False),
        ([], [1, 2, 3], Failure.http(400, "priority is not supported"), False),
    ],
)
def test_an_outage_is_a_time_in_which_no_one_was_served(served, failed_at, error, outage):
    assert outage_in(run_with(served, failed_at, error)) == (error if outage else None)


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """A study whose server hangs up on so many requests, from the first of the first trial."""
    monkeypatch.setattr(outages, "ASK_EVERY_S", 0)
    monkeypatch.setattr(guards, "WATCH_S", 0)
    state = {"down": 0, "when": None}

    def script(seen):
        if seen.path in GENERATING and state["down"] > 0:
            state["down"] -= 1
            return Fault(raw=b"")
        return None

    with scripted(script=script) as server:
        keys = {"goal": "throughput", "requests": 8, "warmup_s": 0, "min_gain": 100.0, "tolerance": 100.0}
        study = Study(engine=Target(url=server.url), workload=WORKLOAD, knobs={KNOB: [1]}, **keys)

        def run(hang_ups, *, every_time=False):
            with open_rig(study, tmp_path, tuning=True, say=print) as rig:
                apply, state["down"], left = rig.apply, 0, [hang_ups]

                def applying(settings, **keys):
                    apply(settings, **keys)
                    if settings and left:
                        state["down"] = hang_ups if every_time else left.pop()

                rig.apply = applying
                return Tuner(study, rig, tmp_path).run()

        yield run


def test_a_run_that_met_an_outage_is_repeated_and_not_blamed_on_the_knob(tuned):
    trial = tuned(30).trials[1]
    assert (trial.settings, trial.summary.requests.ok, trial.summary.requests.failed) == ({KNOB: 1}, 8, 0)


@pytest.mark.parametrize(
    ("hang_ups", "every_time", "said"), [(10**6, False, "was not back"), (30, True, "3 runs in a row")]
)
def test_a_server_that_stays_away_stops_the_study_and_a_resume_repeats_the_run(
    tuned, monkeypatch, hang_ups, every_time, said
):
    monkeypatch.setattr(outages, "PATIENCE_S", 60 if every_time else 0.05)
    with pytest.raises(PerwattError, match=said) as stop:
        tuned(hang_ups, every_time=every_time)
    assert stop.value.exit_status == 1
    assert tuned(0).trials[1].summary.requests.ok == 8
