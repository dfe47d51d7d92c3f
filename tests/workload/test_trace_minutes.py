import pytest

from perwatt.records.load import Load, RequestClass
from perwatt.workload.check import check_load


@pytest.mark.parametrize(
    ("times", "noted"),
    [(["9:00", "9:00", "9:01"], True), (["9:00", "9:01", "9:02"], False), (["9:00:00", "9:00:00", "9:01:07"], False)],
)
def test_times_that_a_spreadsheet_cut_to_the_minute_are_noted(tmp_path, times, noted):
    path = tmp_path / "trace.csv"
    path.write_text("timestamp,prompt_tokens,output_tokens\n" + "".join(f"12/27/2026 {t},100,20\n" for t in times))
    notes = check_load(Load(classes={"main": RequestClass(trace=str(path))}))
    assert any("whole minutes" in note for note in notes) == noted
