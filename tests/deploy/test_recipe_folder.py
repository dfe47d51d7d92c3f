from perwatt.deploy.write.recipe_folder import write_files


def test_an_edit_stays_while_the_recipe_is_the_same(tmp_path):
    write_files(tmp_path, {"serve.sh": "a\n"})
    (tmp_path / "serve.sh").write_text("a\nmine\n")
    (note,) = write_files(tmp_path, {"serve.sh": "a\n"})
    assert "serve.sh has your edits" in note
    assert (tmp_path / "serve.sh").read_text() == "a\nmine\n"


def test_each_edit_is_kept_under_another_name_when_the_recipe_changes(tmp_path):
    write_files(tmp_path, {"serve.sh": "a", "gpu.sh": "g", "router.yaml": "r"})
    (tmp_path / "serve.sh").write_text("first")
    (tmp_path / "gpu.sh").write_text("cards")
    assert len(write_files(tmp_path, {"serve.sh": "b"})) == 2
    (tmp_path / "serve.sh").write_text("second")
    assert "kept as serve.sh.edited-2" in write_files(tmp_path, {"serve.sh": "c"})[0]
    found = {path.name: path.read_text() for path in tmp_path.glob("[a-z]*")}
    assert found == {
        "serve.sh": "c",
        "serve.sh.edited": "first",
        "serve.sh.edited-2": "second",
        "gpu.sh.edited": "cards",
    }


def test_a_folder_with_no_record_loses_nothing_and_an_untouched_one_gets_no_note(tmp_path):
    (tmp_path / "serve.sh").write_text("old")
    (tmp_path / "gpu.sh").write_text("same")
    assert len(write_files(tmp_path, {"serve.sh": "new", "gpu.sh": "same"})) == 1
    assert (tmp_path / "serve.sh.edited").read_text() == "old"
    assert write_files(tmp_path, {"serve.sh": "newer"}) == []
