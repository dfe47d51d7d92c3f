import pytest

from perwatt.host.files import write_json
from perwatt.records.failure import Failure
from perwatt.records.load import Load, RequestClass
from perwatt.records.run import RequestRecord, Run
from perwatt.results.runs import read_run


def stored_and_read(folder, **error):
    request = RequestRecord(class_name="main", status="failed", scheduled_s=0, sent_s=0, ended_s=1, **error)
    run = Run(load=Load(classes={"main": RequestClass(rate=1)}), window_start_s=0, window_end_s=1, requests=[request])
    write_json(folder / "001.json.gz", run)
    return read_run(folder / "001.json.gz").requests[0].failure


@pytest.mark.parametrize(
    "failure",
    [
        Failure("http", 400, "HTTP 400: the prompt has 1503 tokens"),
        Failure("connect", None, "can't connect: Connection refused"),
        Failure("closed", None, "the stream was cut before its end"),
        Failure("stalled", None, "stalled: no token for 5 min"),
        Failure("server-error", None, "error frame: HTTP 503 upstream"),
        Failure("client-limit", None, "the client ran out of open files"),
        Failure("malformed", None, "the reply is not HTTP"),
    ],
    ids=lambda failure: failure.kind,
)
def test_a_failure_stored_as_text_alone_gets_its_kind(failure, tmp_path):
    assert stored_and_read(tmp_path, error=failure.text) == failure


def test_a_stored_kind_outranks_the_text(tmp_path):
    assert stored_and_read(tmp_path, error="stalled", error_kind="closed").kind == "closed"
