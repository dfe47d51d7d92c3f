from types import SimpleNamespace

from perwatt.deploy.readme import readme
from perwatt.records.summary import RequestCounts


def ten_seconds(reply_s, unfinished):
    requests = RequestCounts(sent=40, ok=40 - unfinished, failed=0, unfinished=unfinished)
    return SimpleNamespace(requests=requests, duration_s=10, e2e_s=SimpleNamespace(mean=reply_s, max=reply_s), gpus=[])


def test_requests_in_flight_count_those_that_the_window_cut_off():
    paced = SimpleNamespace(pace_s=0.02, simulated=False)
    assert "(4.00 before, 20.0 paced)" in readme(paced, [], ten_seconds(1, 4), ten_seconds(5, 20))
