import pytest

from tests.doctor.pastes import (
    GB10,
    ask,
    ask_about,
    codes,
    dmon,
    finding,
    metrics,
    problems,
    query,
    ruled_out,
    table,
    undecided,
    write,
)


def test_a_counter_that_grows_is_a_cap_although_no_reading_caught_it_active(tmp_path):
    diagnosis = ask_about(tmp_path, query(100, clock=1400, counter=47_000_000), query(0, clock=1400, counter=7_000_000))
    assert problems(diagnosis) == ["power-capped"]
    assert "for 40% of the time" in diagnosis.findings[0].evidence


def test_a_huge_counter_read_once_is_no_cap(tmp_path):
    diagnosis = ask_about(tmp_path, query(counter=9 * 10**12))
    assert codes(diagnosis) == ["not-capped"]
    assert "only if a second reading shows growth" in diagnosis.findings[0].evidence


def test_a_counter_that_a_reboot_reset_has_not_grown(tmp_path):
    assert problems(ask_about(tmp_path, query(0, counter=9 * 10**9), query(900, counter=0))) == []


@pytest.mark.parametrize(("second", "decided"), [(5_000_000, True), (9_000_000, False)])
def test_counter_lines_without_a_time_decide_only_if_they_stand_still(tmp_path, second, decided):
    paste = "".join(
        f"$ nvidia-smi -q | grep Capping\n    SW Power Capping    : {us} us\n" for us in (5_000_000, second)
    )
    diagnosis = ask_about(tmp_path, paste)
    assert ("not-capped" in codes(diagnosis)) == decided == ("power-capped" not in undecided(diagnosis))
    assert problems(diagnosis) == []


def test_a_cap_that_is_active_while_idle_or_at_the_top_clock_is_no_problem(tmp_path):
    assert codes(ask_about(tmp_path, query(util=0, power=20, clock=210, active=["SW Power Cap"]))) == []
    assert codes(ask_about(tmp_path, query(power=149, clock=1680, active=["SW Power Cap"])), "note") == ["not-capped"]
    assert codes(ask_about(tmp_path, query(power=149, clock=1630, active=["SW Power Cap"])), "note") == ["power-capped"]


def test_a_table_at_its_limit_is_probably_capped_and_dmon_alone_can_not_tell(tmp_path):
    assert finding(ask_about(tmp_path, table(power=149)), "power-capped").confidence == "likely"
    assert "nvidia-smi -q" in undecided(ask_about(tmp_path, dmon([(0, 149, 60, 99, 60, 1500)])))["power-capped"].command


def test_a_brake_explains_a_low_clock_and_outranks_the_rest(tmp_path):
    braked = {"clock": 210, "active": ["HW Slowdown", "HW Power Brake Slowdown"]}
    diagnosis = ask_about(tmp_path, query(0, {"clock": 1300, "active": ["SW Power Cap"]}, braked))
    assert problems(diagnosis) == ["power-brake", "power-capped"]


@pytest.mark.parametrize(("clock", "severity"), [(400, ["problem"]), (900, ["note"]), (1200, [])])
def test_a_clock_that_may_have_been_locked_on_purpose_is_no_problem(tmp_path, clock, severity):
    findings = ask_about(tmp_path, query(clock=clock, power=60)).findings
    assert [each.severity for each in findings if each.code == "stuck-clock"] == severity


def test_an_idle_gpu_at_its_lowest_clock_is_well(tmp_path):
    diagnosis = ask_about(tmp_path, query(**GB10, power=5, clock=208, util=0))
    assert problems(diagnosis) == [] and diagnosis.verdict.startswith("All is well at rest")


def test_a_hot_gpu_that_reports_no_slowdown_is_believed(tmp_path):
    assert problems(ask_about(tmp_path, query(0, temp=70), query(60, temp=87, clock=1600))) == []


def test_a_gpu_that_is_busy_beside_an_idle_engine_polls(tmp_path):
    diagnosis = ask_about(tmp_path, dmon([(0, 120, 50, 100, 0, 1980)] * 4), metrics((0, 0, 0)))
    assert "no request in the engine" in finding(diagnosis, "busy-wait").evidence


def test_a_spark_that_stays_busy_while_its_peer_idles_polls_whatever_it_draws(tmp_path):
    head = write(tmp_path / "head", smi=table("NVIDIA GB10", 14, "N/A", 0, "Not Supported"))
    worker = write(tmp_path / "worker", smi=table("NVIDIA GB10", 31, "N/A", 95, "Not Supported"))
    assert "on worker" in finding(ask(head, worker), "busy-wait").evidence


def test_a_machine_with_a_slower_clock_holds_the_other_back(tmp_path):
    folders = [write(tmp_path / name, q=query(clock=clock)) for name, clock in [("a", 1695), ("b", 1200)]]
    diagnosis = ask(*folders)
    assert problems(diagnosis) == ["node-imbalance"]
    assert "1,695 MHz on a against 1,200 MHz on b" in diagnosis.findings[0].evidence


def test_a_loaded_a10_that_idles_at_52_watts_is_noted(tmp_path):
    diagnosis = ask_about(tmp_path, query(power=52, util=0))
    assert codes(diagnosis, "note") == ["idle-draw"] and "1.2 kWh a day" in diagnosis.findings[0].evidence


def test_ceilings_need_no_capture_where_the_gpu_is_named():
    # 16.1 GB of weights less a 1.05 GB embedding table, 30 times a second, of 600 GB/s.
    (found,) = ask(model="llama-3.1-8b", card="a10", tokens_per_s=30).findings
    assert found.code == "memory-bound" and "75% of memory bandwidth" in found.evidence
    assert codes(ask(model="llama-3.1-8b", card="a10", tokens_per_s=5000, concurrency=256)) == ["compute-bound"]
    assert "None is near" in ruled_out(ask(model="llama-3.1-8b", card="h100", tokens_per_s=5))["memory-bound"]
