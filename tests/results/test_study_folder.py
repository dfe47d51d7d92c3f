import pytest
from msgspec.structs import replace

from perwatt.records.errors import Crashed, InputError
from perwatt.records.load import RequestClass
from perwatt.records.study import Target
from perwatt.results.study_folder import claimed
from tests.tune.scripted_rig import ScriptedRig, study_of, tune

STUDY = study_of({"engine.max-num-seqs": [8]}, budget_s=200.0)


def finish(folder, study=STUDY):
    with claimed(folder, study):
        tune(study, ScriptedRig(lambda settings: {}), folder)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_different_study_is_refused_by_what_differs_and_nothing_changes(tmp_path):
    finish(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="differs in seed, tolerance"):
        finish(tmp_path, replace(STUDY, tolerance=0.2, seed=1))
    assert contents(tmp_path) == before


def test_the_budget_and_allow_live_may_change(tmp_path):
    finish(tmp_path)
    finish(tmp_path, replace(STUDY, budget_s=400.0, allow_live=True))
    assert (tmp_path / "runs/002.json.gz").exists()


def test_a_knobs_values_may_be_in_another_order(tmp_path):
    for values in ([4, 8], [8, 4]):
        finish(tmp_path, replace(STUDY, knobs={"engine.max-num-seqs": values}))
    assert len(list(tmp_path.glob("runs/*"))) == 1


def test_a_trace_counts_by_its_contents_and_not_by_its_path(tmp_path):
    def study(name, tokens):
        (tmp_path / name).write_text(f"timestamp,input_length,output_length\n0,{tokens},5\n1,{tokens},5\n")
        return replace(STUDY, workload={"main": RequestClass(trace=str(tmp_path / name))}, duration_s=60.0)

    finish(tmp_path / "out", study("a.csv", 10))
    finish(tmp_path / "out", study("moved.csv", 10))
    with pytest.raises(InputError, match=r"workload\.main\.trace"):
        finish(tmp_path / "out", study("a.csv", 11))


def test_no_secret_is_stored_so_a_new_key_resumes(tmp_path):
    for key in ("first-hunter2", "second-hunter2"):
        finish(tmp_path, replace(STUDY, engine=Target(command=("vllm", "serve", "m", "--api-key", key))))
    assert not any(b"hunter2" in data for data in contents(tmp_path).values())


@pytest.mark.parametrize("name", ["notes.txt", "study.json", "logs", ".git"])
def test_a_folder_with_other_things_in_it_is_refused(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        finish(tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_second_perwatt_is_kept_out(tmp_path):
    with claimed(tmp_path, STUDY), pytest.raises(InputError, match="Another perwatt"):
        finish(tmp_path)


def test_a_refusal_before_any_start_leaves_no_folder(tmp_path):
    with pytest.raises(InputError, match="busy"), claimed(tmp_path / "out", STUDY):
        raise InputError("busy")
    assert not (tmp_path / "out").exists()


def test_after_a_baseline_that_never_started_the_mended_command_may_use_the_folder(tmp_path):
    with pytest.raises(Crashed), claimed(tmp_path, STUDY):
        (tmp_path / "logs").mkdir()
        (tmp_path / "logs/001.log").write_text("no such model")
        raise Crashed("no such model")
    finish(tmp_path, replace(STUDY, engine=Target(command=("vllm", "serve", "mended"))))
    assert (tmp_path / "result.json").exists() and (tmp_path / "logs/001.log").exists()
