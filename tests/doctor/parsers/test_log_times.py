import pytest

from perwatt.doctor.files import read_paths


def read(folder, *times):
    rows = "".join(f"{time},0,250\n" for time in times)
    (path := folder / "gpu.csv").write_text(f"timestamp,index,power.draw [W]\n{rows}")
    (evidence,) = read_paths([path]).machines
    return [sample.t_s - evidence.gpus[0].samples[0].t_s for sample in evidence.gpus[0].samples]


@pytest.mark.parametrize("days", [("02/11/2026", "03/11/2026"), ("11/02/2026", "11/03/2026"), ("12/03/26", "13/03/26")])
def test_a_log_runs_past_midnight_whether_the_day_or_the_month_comes_first(tmp_path, days):
    assert read(tmp_path, f"{days[0]} 23:59:58", f"{days[1]} 00:00:01", f"{days[1]} 00:00:02") == [0, 3, 4]


def test_a_spreadsheets_count_of_days_is_not_taken_for_seconds(tmp_path):
    assert read(tmp_path, "46328.50000", "46328.50069", "46328.50139") == [0, 0, 0]
