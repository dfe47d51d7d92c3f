import gzip
import json

import msgspec
import pytest
from msgspec.structs import asdict

from perwatt.analysis.summary import summarize
from perwatt.host.files import write_json
from perwatt.records.bench_result import BenchResult
from perwatt.records.errors import InputError
from perwatt.records.load import Load, RequestClass
from perwatt.records.note import Note, with_notes
from perwatt.records.run import RequestRecord, Run
from perwatt.results.migrate import equal_but_for_secrets
from perwatt.results.moved import equal_after_move
from perwatt.results.read import read_folder, result_in, shown_run
from perwatt.results.runs import read_run
from tests.report import samples

ADDED_KEYS = ("kind", "note_details", "run")


def as_an_earlier_release_wrote(result):
    return {key: value for key, value in json.loads(msgspec.json.encode(result)).items() if key not in ADDED_KEYS}


def run_with(ttft_s):
    times = {"scheduled_s": 0, "sent_s": 0, "first_token_s": ttft_s, "last_token_s": 5, "ended_s": 5}
    request = RequestRecord(class_name="main", status="ok", output_tokens=9, **times)
    return Run(load=Load(classes={"main": RequestClass()}), window_start_s=0, window_end_s=6, requests=[request])


def test_a_note_keeps_its_importance_whatever_its_words(tmp_path):
    note = Note("made-up", "warning", "The simulated words of what was once a routine note.")
    write_json(tmp_path / "result.json", with_notes(samples.bench(), [note, None, note]))
    result = read_folder(tmp_path).result
    assert (result.notes, result.note_details) == ([note.text], [note])


@pytest.mark.parametrize(
    ("text", "code", "importance"),
    [
        ("recipe/serve.sh has your edits, and is left as it is.", "recipe-file", "warning"),
        ("GPU 0 also carries a process, so the joules may include work that is not ours.", "gpu-shared", "warning"),
        ("No goal was given and no card's energy can be measured, so it is throughput.", "no-energy-sensor", "warning"),
        ("No goal was given, so it is energy.", "default-goal", "detail"),
        ("Anything else.", "uncoded", "advice"),
    ],
)
def test_an_old_note_gets_a_code_and_an_unknown_one_is_never_hidden(text, code, importance):
    result = result_in(as_an_earlier_release_wrote(samples.tune(notes=[text])), "old")
    assert (result.kind, result.note_details) == ("tune", [Note(code, importance, text)])


def test_the_notes_of_an_old_run_are_migrated(tmp_path):
    stored = json.loads(msgspec.json.encode(run_with(1))) | {"notes": ["Old words."]}
    (tmp_path / "run.json.gz").write_bytes(gzip.compress(json.dumps(stored).encode()))
    assert read_run(tmp_path / "run.json.gz").notes == [Note("uncoded", "advice", "Old words.")]


def test_an_old_bench_with_several_runs_names_the_one_that_it_reports(tmp_path):
    for number in (1, 2, 3):
        write_json(tmp_path / f"runs/{number:03}.json.gz", run_with(number))
    bench = BenchResult(**asdict(summarize(run_with(2))), simulated=False, goal="throughput", findings=[])
    (tmp_path / "result.json").write_text(json.dumps(as_an_earlier_release_wrote(bench)))
    saved = read_folder(tmp_path)
    assert (saved.result.kind, saved.result.run, shown_run(saved)) == ("bench", "runs/002.json.gz", run_with(2))


def test_a_document_of_another_kind_is_refused_by_its_kind():
    with pytest.raises(InputError, match='"check"'):
        result_in({"format": 1, "kind": "check", "verdict": "same"}, "check.json")


def test_a_redacted_part_matches_any_text_and_the_rest_must_be_equal():
    stored = ["TOKEN=<redacted>", "THING=a1"]
    assert equal_but_for_secrets(stored, ["TOKEN=1", "THING=<redacted>"])
    assert not equal_but_for_secrets(stored, ["TOKEN=1", "THING=a2"])


@pytest.mark.parametrize(
    ("volume", "same"),
    [("/b/new/models:/m", True), ("/a/old/models:/m", True), ("/b/new/other:/m", False), ("/b/newer/models:/m", False)],
)
def test_only_the_folder_that_moved_may_differ_in_a_command(volume, same):
    files = "/a/old/deploy/compose.yaml", "/b/new/deploy/compose.yaml:llm"
    assert equal_after_move(["-v", "/a/old/models:/m"], ("-v", volume), *files) == same
