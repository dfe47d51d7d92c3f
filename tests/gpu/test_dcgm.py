import itertools
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from perwatt.analysis.energy import pool_energy
from perwatt.gpu.dcgm import Exporter, parse_dcgm
from perwatt.records.errors import InputError
from tests.analysis.histories import run_of
from tests.doctor.runs import gpu_findings
from tests.standins.clock import Clock, metered
from tests.standins.dcgm import exporter, scrape
from tests.standins.server import scripted


def test_units_are_converted_and_blanks_are_not_readings():
    text = scrape(
        POWER_USAGE="61.500000",
        TOTAL_ENERGY_CONSUMPTION=128_996_013,
        FB_USED=2,
        FB_FREE=6,
        POWER_VIOLATION=3e9,
        CLOCKS_EVENT_REASONS=4,
        GPU_TEMP=2147483634,
        SM_CLOCK=9223372036854775794,
        GPU_UTIL="NaN",
    )
    ((gpu, sample),) = parse_dcgm(text.replace("\n", "\r\n"), "other")
    assert (gpu.host, gpu.index, gpu.name, gpu.memory_bytes) == ("worker", 0, "NVIDIA L4", 8 << 20)
    assert (sample.power_w, sample.energy_j, sample.memory_used_bytes) == (61.5, 128_996.013, 2 << 20)
    assert (sample.events, sample.event_totals_s) == (("sw_power_cap",), {"sw_power_cap": 3})
    assert sample.temperature_c is sample.sm_clock_mhz is sample.utilization_pct is None


def test_both_generations_of_names_give_the_same_readings():
    old = scrape(POWER_USAGE=61.5, TOTAL_ENERGY_CONSUMPTION=9_500, SM_CLOCK=1410, GPU_TEMP=55, GPU_UTIL=57)
    old += scrape(MEM_COPY_UTIL=29, FB_USED=3, FB_FREE=5, THERMAL_VIOLATION=2e9)
    new = scrape(BOARD_POWER_WATTS=61.5, GPU_ENERGY_JOULES_TOTAL=9.5, SM_CLOCK_HERTZ=1.41e9, GPU_TEMP_CELSIUS=55)
    new += scrape(GPU_UTIL_RATIO=0.57, MEMORY_UTIL_RATIO=0.29, FB_USED_BYTES=3 << 20, FB_CAPACITY_BYTES=8 << 20)
    new += scrape(GPU_THERMAL_THROTTLE_SECONDS_TOTAL=2)
    assert parse_dcgm(new, "") == parse_dcgm(old, "") == parse_dcgm(old + new, "")
    assert parse_dcgm(new, "")[0][1].utilization_pct == 57


def test_an_address_that_balances_over_nodes_is_refused():
    nodes = itertools.cycle(["GPU-a", "GPU-a", "GPU-b"])
    with exporter(lambda: scrape(next(nodes), POWER_USAGE=70)) as server, pytest.raises(InputError, match="balances"):
        Exporter(server.url)


def test_the_slices_of_a_gpu_count_it_once():
    text = "".join(scrape(labels=f',GPU_I_ID="{part}"', POWER_USAGE=90) for part in (1, 2))
    assert [sample.power_w for _, sample in parse_dcgm(text, "")] == [90]


@given(st.text('{}",=\\ \n#a1e-'), st.integers(0, 120))
def test_a_garbled_line_spoils_no_other(junk, at):
    line = scrape("GPU-bad", GPU_UTIL=5)
    found = parse_dcgm(line[:at] + junk + line[at:] + "\n" + scrape(POWER_USAGE=70), "")
    assert {gpu.uuid: sample.power_w for gpu, sample in found}["GPU-far"] == 70


def test_a_live_exporter_gives_joules_and_a_stale_one_a_warning(monkeypatch):
    clock = Clock(monkeypatch, "perwatt.gpu.sampler", "perwatt.gpu.dcgm")

    def text():
        live = scrape(POWER_USAGE=70, TOTAL_ENERGY_CONSUMPTION=round(70_000 * (100 + clock.now_s)))
        return live + scrape("GPU-stale", 1, POWER_USAGE=15, TOTAL_ENERGY_CONSUMPTION=5000)

    with exporter(text) as server:
        meter = metered([Exporter(server.url)], clock, 10)
    live, stale = (run_of(history, window=(1, 10)) for history in meter.histories())
    energy = pool_energy([live], 1, 1, 1)
    assert (energy.source, energy.joules) == ("dcgm counter", approx(70 * 9))
    assert pool_energy([stale], 1, 1, 1) is None
    assert [(f.code, f.severity) for f in gpu_findings(stale)] == [("few-samples", "problem")]


def test_an_exporter_that_goes_away_gives_no_reading():
    with exporter(lambda: scrape(POWER_USAGE=70)) as server:
        source = Exporter(server.url.removeprefix("http://"))
        assert source.read(0)["GPU-far"].power_w == 70
    assert source.read(0) == {}


def test_a_wrong_address_is_refused_with_the_cause():
    with socket.socket() as closed, scripted() as engine:
        closed.bind(("127.0.0.1", 0))
        for url, cause in [
            (f"127.0.0.1:{closed.getsockname()[1]}", "refused"),
            (engine.url, "no DCGM_FI_DEV_ series"),
            ("ftp://127.0.0.1", "not an http address"),
            ("127.0.0.1:port", "can't read it"),
        ]:
            with pytest.raises(InputError, match=cause):
                Exporter(url)
