import json
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion

from perwatt.feed.results import open_results
from perwatt.feed.rows import Defaults
from perwatt.feed.sender import parse_retry_after
from perwatt.feed.workers import Worker
from perwatt.records.errors import InputError, PerwattError
from tests.feed.batch import Batch, line
from tests.router.harness import until
from tests.standins.server import Fault, scripted


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.setattr("perwatt.feed.job.FIRST_WAIT_S", 0.01)
    monkeypatch.setattr("perwatt.feed.job.LONGEST_WAIT_S", 0.02)
    monkeypatch.setattr("perwatt.feed.replica.CHECK_DOWN_S", 0.01)
    monkeypatch.setattr("perwatt.feed.replica.CHECK_GAP_S", 0.001)
    return Batch(tmp_path)


def by_user(faults):
    """`faults` maps a row's name to what each of its attempts meets."""
    left = {name: iter(each) for name, each in faults.items()}
    return lambda seen: seen.body and next(left.get(seen.body["user"], iter(())), None)


def attempts(server):
    return Counter(seen.body["user"] for seen in server.requests)


def test_the_output_is_openais_batch_format(batch):
    batch.write(range(50))
    with scripted(api_key="secret-key") as server:
        result = batch.run(server, key="secret-key")
    row = batch.rows()["49"]
    assert (list(row), row["error"], row["response"]["status_code"]) == (
        ["id", "custom_id", "response", "error"],
        None,
        200,
    )
    assert ChatCompletion.model_validate(row["response"]["body"]).choices[0].message.content == " w0 w1 w2"
    assert (result.requests.ok, result.prompt_tokens, result.output_tokens, result.joules) == (50, 100, 150, None)


def test_failures_are_retried_or_get_an_error_row_and_the_job_goes_on(batch):
    faults = {
        "fifth": [Fault(500), Fault(503), Fault(cut_after=0), Fault(200, b"<html>")],
        "never": [Fault(500)] * 99,
        "full": [Fault(429)] * 99,
        "bad": [Fault(400, "Too long.")] * 99,
        "moved": [Fault(307, headers={"Location": "/v1/completions"})],
        "lies": [Fault(200, {"error": {"message": "Out of memory."}})] * 99,
        "odd": [Fault(200, b'{\r\n "text": "a\xe2\x80\xa8b\xff",\n "usage": {"prompt_tokens": "many"}}')],
    }
    batch.write([*faults, "good"])
    batch.requests.write_text(batch.requests.read_text() + "\n{broken\n")
    with scripted(script=by_user(faults)) as server:
        result = batch.run(server)
    rows, made = batch.rows(), attempts(server)
    assert {name: row["error"] and row["error"]["code"] for name, row in rows.items()} == {
        **dict.fromkeys(["fifth", "odd", "good"]),
        "never": "http_500",
        "full": "http_429",
        "bad": "http_400",
        "moved": "http_307",
        "lies": "no_reply",
        "line-10": "invalid_line",
    }
    assert [made[name] for name in faults] == [5, 6, 8, 1, 1, 6, 1]
    assert rows["bad"]["response"]["body"]["error"]["message"] == "Too long."
    assert rows["odd"]["response"]["body"]["text"] == "a\u2028b\ufffd"
    assert (result.rows_ok, result.rows_failed) == (3, 6)


def test_retry_after_holds_back_its_row_and_then_the_whole_replica(batch):
    wait = Fault(429, headers={"Retry-After": "0.3"})
    batch.write("abc")
    with scripted(script=by_user({"a": [wait], "b": [wait]})) as server:
        batch.run(server, concurrency=1)
    first, second, *later = server.requests
    assert [seen.body["user"] for seen in (first, second)] == ["a", "b"]
    assert min(seen.arrived_s for seen in later) >= second.arrived_s + 0.3


def test_retry_after_may_be_a_date_or_nonsense():
    assert 90 < parse_retry_after(formatdate(time.time() + 120, usegmt=True)) <= 120
    assert [parse_retry_after(text) for text in ("", "soon", "-1", "nan", "1e9")] == [0, 0, 0, 0, 3600]


def test_a_server_that_goes_away_pauses_the_job(batch):
    batch.write(range(100))
    with ThreadPoolExecutor() as pool:
        with scripted(script=by_user({"50": [Fault(stall_after=0)]}), token_s=0.002) as first:
            running = pool.submit(batch.run, first)
            until(lambda: attempts(first)["50"])
        until(lambda: any("The job waits" in text for text in batch.said))
        time.sleep(0.3)  # longer than all of a row's waits between attempts
        with scripted(first.port):
            assert running.result(30).requests.ok == len(batch.rows()) == 100


def test_a_long_overload_makes_no_error_rows(batch):
    batch.write(range(60))
    refusals = iter([Fault(503)] * 40)
    with scripted(script=lambda seen: seen.body and next(refusals, None)) as server:
        assert batch.run(server).requests.ok == 60


@pytest.mark.parametrize("status", [404, 500])
def test_a_replica_that_fails_everything_costs_no_row(batch, status):
    batch.write(range(60))
    with scripted(script=lambda seen: seen.body and Fault(status)) as broken, scripted(slots=4, token_s=0.001) as good:
        assert batch.run(broken, good).requests.ok == 60


def test_rows_leave_a_replica_that_hangs(batch, monkeypatch):
    monkeypatch.setattr("perwatt.feed.replica.PATIENCE_S", 0.1)
    monkeypatch.setattr("perwatt.feed.replica.CHECK_UP_S", 0.01)
    batch.write(range(20))
    with scripted(token_s=0.02) as good:

        def hang(seen):
            if seen.body:
                until(lambda: len(attempts(good)) == 20)

        with scripted(script=hang) as hung:
            assert batch.run(hung, good, concurrency=2).requests.ok == 20
    assert any("does not answer" in text for text in batch.said)


def test_a_reply_that_never_comes_is_asked_for_again(batch):
    batch.write("a")
    with scripted(script=by_user({"a": [Fault(stall_after=0)]})) as server:
        assert batch.run(server, timeout_s=0.3).requests.ok == 1
        assert server.requests[0].cancelled


def test_what_would_fail_every_row_stops_the_job_before_any(batch, monkeypatch):
    batch.write("a")
    with scripted(api_key="right") as server:
        with pytest.raises(InputError, match="Set OPENAI_API_KEY"):
            batch.run(server, key="wrong")
        with pytest.raises(InputError, match='Did you mean "scripted"'):
            batch.run(server, key="right", defaults=Defaults(model="scriptd"))
    monkeypatch.setattr("perwatt.feed.job.START_WAIT_S", 0.05)
    with pytest.raises(PerwattError, match="No answer from"):
        batch.run(server)
    assert batch.rows() == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (line("a") + line("b") + line("a"), 'lines 1 and 3 both have the id "a"'),
        ("", "is empty"),
        ("prompt,id\nhello,1\n", "holds no request"),
        (json.dumps([{"prompt": "a"}, "b"], indent=1), "not JSON Lines"),
    ],
    ids=len,
)
def test_a_bad_file_is_refused_before_anything_is_sent(batch, text, message):
    batch.requests.write_text(text)
    with scripted() as server, pytest.raises(InputError, match=message):
        batch.run(server)
    assert (server.requests, batch.out.exists()) == ([], False)


def test_it_resumes_from_an_output_cut_at_any_byte(batch):
    batch.write("abc")
    with scripted() as server:
        batch.run(server)
        whole = batch.out.read_bytes()
        row_bytes = whole.index(b"\n") + 1
        for cut in (0, 1, 9, row_bytes - 1, row_bytes, row_bytes + 1, len(whole) - 1, len(whole)):
            batch.out.write_bytes(whole[:cut])
            result = batch.run(server)
            kept = whole[: cut + 1].count(b"\n")  # a row that lacks only its newline is whole
            assert (result.requests.already_done, sorted(batch.rows())) == (kept, ["a", "b", "c"])
            assert batch.out.read_bytes().endswith(b"}\n")
            assert result.requests.ok == 3 - result.requests.already_done


@pytest.mark.parametrize("text", ["my notes", '{"id": 1}', line("a"), "{\n" + line("a")], ids=len)
def test_a_file_that_is_no_output_is_left_alone(batch, text):
    batch.write("a")
    batch.out.write_text(text)
    with scripted() as server, pytest.raises(InputError, match="not a row of Batch output"):
        batch.run(server)
    assert batch.out.read_text() == text


def test_the_output_of_other_requests_or_of_a_running_job_is_refused(batch):
    with scripted() as server:
        batch.requests.write_text('"one"\n')
        batch.run(server)
        with open_results(batch.out), pytest.raises(InputError, match="Another perwatt feed"):
            batch.run(server)
        batch.requests.write_text('"two"\n')
        with pytest.raises(InputError, match="for another request"):
            batch.run(server)
    assert server.requests[0].body == {"prompt": "one", "model": "scripted"}


def test_failed_rows_stay_until_they_are_asked_for_again(batch):
    batch.write("ab")
    with scripted(script=by_user({"a": [Fault(400)]})) as server:
        assert batch.run(server).rows_failed == batch.run(server).rows_failed == 1
        assert batch.run(server, retry_failed=True).rows_failed == 0
    assert (attempts(server), len(batch.rows())) == ({"a": 2, "b": 1}, 2)


def test_retrying_the_failed_keeps_a_last_row_that_lacks_its_newline(batch):
    batch.write("ab")
    with scripted(script=by_user({"a": [Fault(400)]})) as server:
        batch.run(server, concurrency=1)
        batch.out.write_bytes(batch.out.read_bytes()[:-1])
        assert batch.run(server, retry_failed=True).rows_ok == 2
    assert attempts(server) == {"a": 2, "b": 1}


def save_as_an_editor(path):
    path.with_suffix(".new").write_bytes(path.read_bytes())
    path.with_suffix(".new").replace(path)


def at_row(name, act):
    def script(seen):
        if seen.body and seen.body["user"] == name and not done:
            done.append(act())

    done = []
    return script


@pytest.mark.parametrize("harm", [Path.unlink, save_as_an_editor, lambda path: path.write_text("")])
def test_an_output_that_is_lost_meanwhile_is_an_error_and_the_same_command_mends_it(batch, harm):
    batch.write(range(20))
    with scripted(script=at_row("10", lambda: harm(batch.out))) as server:
        with pytest.raises(PerwattError, match="while the job ran") as raised:
            batch.run(server, concurrency=1)
        assert raised.value.exit_status == 1
        assert batch.run(server).rows_ok == len(batch.rows()) == 20


@pytest.mark.parametrize("names", [[], range(45), range(51), [*range(45), *"abcde"]], ids=len)
def test_an_input_that_changes_meanwhile_stops_the_job_with_no_false_row(batch, monkeypatch, names):
    monkeypatch.setattr("perwatt.feed.rows.READ_BYTES", 300)
    batch.write(range(50))
    with scripted(script=at_row("3", lambda: batch.write(names))) as server:
        with pytest.raises(InputError, match="held 50 rows when it was checked"):
            batch.run(server, concurrency=1)
        batch.write(range(50))
        assert batch.run(server).rows_ok == len(batch.rows()) == 50


def only_its_own(seen):
    if seen.method == "POST" and not seen.path.startswith("/v1/"):
        return Fault(404, "Not Found")
    if seen.body and seen.body["model"] == "unlisted-adapter":
        return Fault(200, {"choices": []})
    if seen.body and seen.body["model"] != "scripted":
        return Fault(404, f"The model `{seen.body['model']}` does not exist.")
    return None


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/chat/completions", "/openai/d/big/chat/completions"])
def test_a_file_for_a_hosted_api_runs_with_a_model_named_and_is_refused_without(batch, path):
    hosted = "".join(map(line, range(40))).replace("scripted", "hosted").replace("/v1/chat/completions", path)
    batch.requests.write_text(hosted)
    with scripted(script=only_its_own) as server:
        with pytest.raises(InputError, match="add --model scripted"):
            batch.run(server)
        assert batch.rows() == {}
        batch.requests.write_text(hosted + line("own").replace("scripted", "unlisted-adapter"))
        result = batch.run(server, defaults=Defaults(model="scripted"))
    assert (result.rows_ok, result.requests.retries) == (41, 0)
    assert {seen.body["model"] for seen in server.requests if seen.body["user"] == "own"} == {"unlisted-adapter"}


def test_one_row_with_a_wrong_model_is_only_an_error_row(batch):
    batch.requests.write_text(line("a").replace("scripted", "hosted") + line("b"))
    with scripted(script=only_its_own) as server:
        result = batch.run(server)
    assert (result.rows_ok, result.rows_failed) == (1, 1)


def test_a_full_disk_stops_the_job_with_a_message(batch):
    batch.write(range(50))
    batch.out = Path("/dev/full")
    with scripted() as server, pytest.raises(PerwattError, match="No space left on device.*resumes"):  # noqa: RUF043
        batch.run(server)


def test_a_pipe_is_sent_as_it_comes(batch):
    os.mkfifo(batch.requests)

    def produce():
        with batch.requests.open("w") as pipe:
            print(line("a"), file=pipe, flush=True)
            until(lambda: batch.out.exists() and batch.out.read_text())
            print(line("b"), file=pipe)

    threading.Thread(target=produce, daemon=True).start()
    with scripted() as server:
        assert batch.run(server).requests.total == len(batch.rows()) == 2


def test_workers_share_the_sending(batch, monkeypatch):
    os.mkfifo(batch.requests)
    sent, send = [], Worker.send
    monkeypatch.setattr(Worker, "send", lambda *given: (sent.append(given), send(*given)))

    def produce():
        with batch.requests.open("w") as pipe:
            for name in range(2000):
                print(line(name), file=pipe, flush=True)
                time.sleep(0.02)
                if len(sent) >= 3:
                    return

    threading.Thread(target=produce, daemon=True).start()
    with scripted() as server:
        result = batch.run(server, processes=2)
    assert len(sent) >= 3
    assert result.requests.ok == len(batch.rows()) == len(server.requests)


def test_progress_and_the_summary_show_the_gpus_and_what_limited_the_job(batch, nvml, monkeypatch):
    monkeypatch.setattr("perwatt.feed.watch.TICK_S", 0.05)
    monkeypatch.setattr("perwatt.feed.watch.STRETCH_S", 0.7)
    monkeypatch.setattr("perwatt.feed.replica.SCRAPE_S", 0.05)
    nvml.add(draw_w=100, utilization_pct=97)
    batch.write(range(120))
    with scripted(slots=2, token_s=0.01) as server:
        began_s = time.monotonic()
        result = batch.run(server, gpus=("0",))
        longest_s = time.monotonic() - began_s
    # However loaded the machine is, the metered time lies between these two.
    shortest_s = server.requests[-1].arrived_s - server.requests[0].arrived_s
    assert 95 * shortest_s <= result.joules <= 105 * longest_s
    assert result.joules_per_output_token == result.joules / 360
    assert any(all(part in text for part in ("requests/s", "left", "GPU 97%", "J/token")) for text in batch.shown)
    assert "limited by the engine" in result.limited_by


def test_the_doctor_is_told_only_of_requests_at_replicas_that_have_metrics(batch, monkeypatch):
    told = []
    monkeypatch.setattr("perwatt.feed.run.what_limited", lambda *given: (told.append(given[2]), []))
    batch.write(range(100))
    with scripted(token_s=0.01) as seen, scripted(token_s=0.01, metrics=False) as unseen:
        batch.run(seen, unseen, concurrency=4)
    assert 0 < told[0] <= 4
