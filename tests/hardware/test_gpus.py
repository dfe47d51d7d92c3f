import pytest

from perwatt.hardware.gpus import find_gpus, find_profile, profile_names, profile_of
from perwatt.records.errors import InputError


def test_only_gpus_with_measurements_are_graded_fitted():
    fitted = {name for name in profile_names() if find_profile(name).grade == "fitted"}
    assert fitted == {"h100-sxm", "h100-pcie", "h200", "b200", "a100", "gb10", "rtx-4090"}


def test_the_drivers_name_finds_its_own_profile_and_no_near_one():
    assert all(profile_of(find_profile(name).name) is find_profile(name) for name in profile_names())
    for other in ("NVIDIA A10G", "NVIDIA A100-SXM4-40GB", "NVIDIA H100 NVL", "NVIDIA GeForce RTX 4090 Laptop GPU"):
        assert profile_of(other) is None


def test_a_users_file_borrows_figures_but_not_the_grade(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("like: H100-SXM\nname: Mine\nBandwidth-GBs: 4000\nfit: {flop_pj: 2}\n")
    (gpu, count), h100 = find_gpus(f"{path}:4"), find_profile("H100_SXM")
    assert (gpu.name, gpu.grade, gpu.bandwidth_gbs, gpu.fit.flop_pj, count) == ("Mine", "datasheet", 4000, 2, 4)
    assert (gpu.tflops, gpu.fit.layer_us) == (h100.tflops, h100.fit.layer_us)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: Mine", 'needs the key "memory_gib"'),
        ("like: h10", "not a built-in profile"),
        ("like: a10\nbandwith_gbs: 1", 'Did you mean "bandwidth_gbs"'),
        ("like: a10\ntflops: 0", "at least"),
        ("like: a10\nidle_w: 200", "idle_w must be below"),
        ("like: a10\nmax_clock_mhz: 1.7", "min_clock_mhz must be below"),
    ],
)
def test_a_wrong_file_names_the_key(tmp_path, text, message):
    (path := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        find_profile(str(path))


@pytest.mark.parametrize("text", ["a10:0", "a10:two", "a10:", "a10:100000", "h100-sx", ""])
def test_a_wrong_name_or_count_is_refused(text):
    with pytest.raises(InputError):
        find_gpus(text)
