import gzip
import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perwatt.doctor import files
from perwatt.doctor.diagnosis import diagnosis_of
from perwatt.doctor.files import read_paths
from perwatt.doctor.saved import check_destination, save_evidence
from perwatt.host.files import to_json
from perwatt.records.errors import InputError
from perwatt.report.doctor import show_diagnosis
from tests.doctor.pastes import (
    GB10,
    XML,
    ask,
    ask_about,
    dcgm,
    dmon,
    log,
    metrics,
    problems,
    query,
    table,
    write,
)

RESULT = {"model_id": "Qwen/Qwen3-8B", "completed": 9, "num_prompts": 10, "duration": 3.0, "output_throughput": 300.0}
SUMMARY = "Successful requests:    9\nOutput token throughput (tok/s):   300.00  \nMedian TTFT (ms):   25.00\n"
PASTES = [
    query(0, counter=5, active=["SW Power Cap"]) + query(9, temp=90, counter=7, active=["HW Slowdown"]),
    query(**GB10, power=15, clock=700),
    table(),
    XML,
    dmon((gpu, 60 + n, 80 + n, 30 * n, 0, 1900 - 500 * n) for n in range(4) for gpu in (0, 1)),
    "timestamp, power.draw [W], utilization.gpu [%]\n" + "2026/03/02 10:00:00.001, 47.50 W, 96 %\n" * 3,
    "10:00:00 gpu0 power=47.5W util=96%\n",
    dcgm(),
    log((100, 0, 12, 400), (2, 98, 99, 0, "Preemptions: 4, "), (1, 5, 3, 0)),
    metrics((4, 1, 0.5), (40, 9, 0.9), at_s=0) + metrics((4, 1, 0.5), at_s=9, tokens=90),
    json.dumps(RESULT, indent=2),
    SUMMARY,
    "$ vllm serve Qwen/Qwen3-8B \\\n -tp 2 --max-num-seqs 8 --swap-space 1\n",
]


@st.composite
def damaged(draw):
    lines = "\n".join(draw(st.lists(st.sampled_from(PASTES), min_size=1, max_size=3))).splitlines()
    chance = random.Random(draw(st.integers(0, 9999)))
    harm = draw(st.sampled_from(["shuffle", "reverse", "drop", "cut lines", "zeros", "none"]))
    if harm == "shuffle":
        chance.shuffle(lines)
    lines = {
        "reverse": lines[::-1],
        "drop": [line for line in lines if chance.random() < 0.6],
        "cut lines": [line[: chance.randint(0, 2 * len(line))] for line in lines],
        "zeros": [re.sub(r"\d+", lambda digits: chance.choice([digits[0], "0"]), line) for line in lines],
    }.get(harm, lines)
    text = "\n".join(lines)
    return text[draw(st.integers(0, len(text) // 3)) : draw(st.integers(len(text) // 2, len(text)))]


@settings(max_examples=200)
@given(st.lists(damaged(), min_size=1, max_size=2))
@pytest.mark.slow
def test_no_cut_or_reordered_capture_gives_a_traceback(tmp_path, texts):
    folders = [write(tmp_path / str(place), paste=text) for place, text in enumerate(texts)]
    reading = read_paths(folders)
    assert len(reading.sources) + len(reading.unreadable) == len(texts)
    if reading.machines:
        assert json.loads(to_json(diagnosis_of(reading)))["format"] == 1


@pytest.mark.parametrize("text", [json.dumps(RESULT), json.dumps(RESULT, indent=2), SUMMARY])
def test_a_result_of_vllm_bench_serve(tmp_path, text):
    (result,) = ask_about(tmp_path, f"$ cat result\n{text}").benchmarks
    assert (result.requests_ok, result.output_tokens_per_s) == (9, 300)


def test_a_logs_token_rate_leaves_out_the_gaps_in_which_it_is_silent(tmp_path):
    busy = log(*[(4, 0, 5, 120.0)] * 4)
    (engine,) = ask_about(tmp_path, busy + busy.replace(" 10:", " 15:")).engines
    assert (engine.readings, engine.output_tokens_per_s) == (8, pytest.approx(120))


def test_a_log_and_a_scrape_of_one_engine_are_not_added_up(tmp_path):
    diagnosis = ask_about(tmp_path, log(*[(50, 0, 5, 900)] * 3), metrics((50, 0, 0.05)))
    assert [engine.running for engine in diagnosis.engines] == [50] and problems(diagnosis) == []


def test_scrapes_of_two_processes_are_two_replicas(tmp_path):
    assert problems(ask_about(tmp_path, metrics((64, 30, 0.5), started=1), metrics((2, 0, 0), started=2))) == [
        "replica-imbalance"
    ]


def test_a_folder_of_folders_is_several_machines(tmp_path):
    for name in ("a", "b"):
        write(tmp_path / "all" / name, q=query(), smi=table())
    assert [(gpu.host, gpu.readings) for gpu in ask(tmp_path / "all").gpus] == [("a", 2), ("b", 2)]


def test_unreadable_files_are_named_and_the_rest_are_used(tmp_path):
    write(tmp_path, notes="The GPU draws 47 W, and I don't know why.\n", empty="")
    (tmp_path / "wide").write_bytes(table().encode("utf-16"))
    (tmp_path / "good.gz").write_bytes(gzip.compress(table().encode()))
    (tmp_path / "bad.gz").write_bytes(b"\x1f\x8b not whole")
    bad = [tmp_path / name for name in ("notes", "empty", "wide", "bad.gz", "absent")]
    diagnosis = ask(*bad, tmp_path / "good.gz")
    assert [line.partition(": ")[0] for line in diagnosis.unreadable] == list(map(str, bad))
    assert "UTF-8" in diagnosis.unreadable[2] and diagnosis.gpus[0].power_w == 90
    with pytest.raises(InputError, match="None of the files"):
        ask(*bad)


def test_the_trials_of_an_unfinished_study_are_not_taken_for_machines(tmp_path):
    write(write(tmp_path, **{"study.json": "{}"}) / "runs", trial=query())
    reading = read_paths([tmp_path])
    assert reading.machines == [] and "did not finish" in reading.unreadable[0]


def test_a_file_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_FILE_CHARACTERS", 100)
    assert "over the limit" in read_paths([write(tmp_path, q=query()) / "q"]).unreadable[0]


def test_saved_evidence_gives_the_same_diagnosis_without_secrets_or_prompts(tmp_path):
    command = "$ vllm serve m --api-key hunter2-hunter2 --chat-template 'You are the CEO' --swap-space 0\n"
    machine = write(tmp_path / "box", q=PASTES[0], log=PASTES[8], command=command)
    save_evidence(tmp_path / "saved.json", read_paths([machine]).machines)
    assert not re.search("hunter2|CEO", (tmp_path / "saved.json").read_text())
    again, first = ask(tmp_path / "saved.json"), ask(machine)
    assert (again.findings, again.gpus, again.engines) == (first.findings, first.gpus, first.engines)


def test_saving_never_writes_over_a_capture(tmp_path):
    with pytest.raises(InputError, match="holds something else"):
        check_destination(write(tmp_path, q=query()) / "q")


def test_the_command_prints_one_json_document_and_names_bad_files_on_stderr(perwatt, tmp_path):
    write(tmp_path, q=query(name="[red]A10\x07"), junk="?")
    done = perwatt("doctor", "q", "junk", "--json")
    document = json.loads(done.stdout)
    assert (done.returncode, document["format"], done.stderr[:5]) == (0, 1, "junk:")
    assert [document["gpus"][0][key] for key in ("power_w", "sm_clock_mhz", "utilization_pct")] == [90, 1695, 97]
    assert {"code", "severity", "evidence", "advice"} <= set(document["findings"][0])


def test_the_terminal_shows_a_files_text_as_text(tmp_path, capsys):
    show_diagnosis(ask_about(tmp_path, query(name="[red]A10\x07")))
    shown = capsys.readouterr().out
    assert shown.startswith("All is well") and "[red]A10\\x07" in shown and "\x07" not in shown
    assert "Ruled out" in shown and "Run: perwatt doctor --model" in shown


@pytest.mark.parametrize(
    "question",
    [{"tokens_per_s": 0}, {"link_gbps": float("nan")}, {"model": "nonesuch"}, {"probe": True}, {"card": "z9"}],
)
def test_bad_options_are_bad_input(tmp_path, question):
    with pytest.raises(InputError):
        ask_about(tmp_path, query(), **question)


def test_strict_fails_only_on_a_problem(perwatt, tmp_path):
    write(tmp_path, well=query(), ill=query(active=["HW Power Brake Slowdown"]))
    assert [perwatt("doctor", name, "--strict").returncode for name in ("well", "ill")] == [0, 3]
