import pytest

from perwatt.doctor.files import read_paths
from perwatt.doctor.parsers.readings import number
from tests.doctor.pastes import XML, dcgm, dmon, query, table


@pytest.fixture
def gpus(tmp_path):
    def read(*texts):
        for place, text in enumerate(texts):
            (tmp_path / str(place)).write_text(text)
        reading = read_paths([tmp_path / str(place) for place in range(len(texts))])
        assert reading.unreadable == []
        return reading.machines[0].gpus

    return read


def figures(gpu):
    return [(s.power_w, s.sm_clock_mhz, s.utilization_pct) for s in gpu.samples]


@pytest.mark.parametrize("cell", ["N/A", "[N/A]", "[Not Supported]", "-", "", "ERR!", "nan", "inf", "-1", "1.2.3"])
def test_what_is_not_a_reading_is_unknown(cell):
    assert number(cell) is None


@pytest.mark.parametrize(
    "pasted",
    [
        lambda text: text,
        lambda text: "\n".join(line.strip() for line in text.splitlines()),
        lambda text: "".join(f"> {line}\r\n" for line in text.splitlines()),
        lambda text: f"```\nme@box:~$ nvidia-smi -q\n{text.replace('  ', ' ' + chr(160))}```\n",
    ],
    ids=["plain", "unindented", "quoted", "fenced"],
)
def test_query_takes_the_gpus_own_figures_and_not_those_of_its_parts(gpus, pasted):
    (gpu,) = gpus(pasted(query(power=90, clock=1500, top=1695, util=97, active=["SW Power Cap"], counter=2_500_000)))
    (sample,) = gpu.samples
    assert figures(gpu) == [(90, 1500, 97)]
    assert (gpu.info.name, gpu.info.max_sm_clock_mhz, gpu.info.memory_bytes) == ("NVIDIA A10", 1695, 23028 << 20)
    assert (sample.events, sample.event_totals_s) == (("sw_power_cap",), {"sw_power_cap": 2.5})


def test_sections_asked_for_one_by_one_make_one_gpu(gpus):
    head = "Timestamp : Mon Mar  2 10:00:0{} 2026\nGPU 00000000:01:00.0\n"
    power = "    Power Readings\n  Power Draw : 47.10 W\n  Power Limit : N/A\n Power Samples\n  Max : 99.0 W\n"
    clocks = "    Clocks\n  SM : 2502 MHz\n  Max Clocks\n  SM : 3003 MHz\n SM Clock Samples\n  Avg : 5 MHz\n"
    reasons = "    Clocks Throttle Reasons\n  SW Power Cap : Not Active\n"
    (gpu,) = gpus("".join(head.format(n) + part for n, part in enumerate([power, clocks, reasons])))
    assert figures(gpu) == [(47.1, None, None), (None, 2502, None), (None, None, None)]
    assert (gpu.samples[2].events, gpu.info.power_limit_w) == ((), None)


@pytest.mark.parametrize("text", [XML, XML.replace("\n", ""), XML[: XML.index("</max_clocks>")]])
def test_xml_whole_on_one_line_or_cut(gpus, text):
    (gpu,) = gpus(text)
    assert (figures(gpu), gpu.samples[0].events, gpu.info.max_sm_clock_mhz) == (
        [(71.5, 1200, 99)],
        ("sw_power_cap",),
        2040,
    )


def test_xml_entities_are_never_expanded(gpus):
    (gpu,) = gpus(XML.replace('SYSTEM "nvsmi_device_v11.dtd"', '[<!ENTITY w "5">]').replace("1200", "&w;"))
    assert figures(gpu) == [(71.5, None, 99)]


def test_formats_in_one_paste_describe_one_gpu(gpus):
    (gpu,) = gpus(f"$ nvidia-smi\n{table('NVIDIA A...', 80)}$ dmon\n{dmon([(0, 70, 60, 90, 50, 1600)])}^C{query()}")
    assert (gpu.info.name, sorted(sample.power_w for sample in gpu.samples)) == ("NVIDIA A10", [70, 80, 90])


def test_a_cut_dmon_row_is_left_out(gpus):
    (gpu,) = gpus(dmon([(0, 70, 60, 90, 50, 1600)] * 2) * 2 + "    0     7")
    assert figures(gpu) == [(70, 1600, 90)] * 4


def test_dmon_violation_columns_are_clock_events(gpus):
    (gpu,) = gpus("# gpu pwr pviol tviol\n# Idx W % bool\n 0 150 100 0\n 0 90 0 0\n")
    assert [sample.events for sample in gpu.samples] == [("sw_power_cap",), ()]


@pytest.mark.parametrize(
    "text",
    [
        "timestamp, power.draw [W], clocks.current.sm [MHz], utilization.gpu [%]\n"
        "2026/03/02 23:59:59.000, 47.50 W, 2502 MHz, 96 %\n2026/03/03 00:00:01.000, 14.70 W, 2411 MHz, 0 %\n",
        "elapsed_s,cpu_power_w,power_w,sm_mhz,gpu_util\n10,5,47.5,2502,96\n\n12,5,14.7,2411,0\n",
        'Log\n"Time";"Power (W)";"SM clock (MHz)";"Util %"\n23:59:59;47,5;2.502;96\n00:00:01;14,7;2.411;0\n'
        ";;;\nSum;62;;",
        "ts\tpower_mw\tclock_ghz\tutil\n1772445600000\t47500\t2.502\t96\n1772445602000\t14700\t2.411\t0\n",
        "| time | power | clock | util |\n|---|---|---|---|\n"
        "| 1 | 47.5 W | 2,502 MHz | 96% |\n| 3 | 14.7 W | 2,411 MHz | 0% |",
        "time  watts  clk  util\n2026-03-02 10:00:00 47.5 2502 96\n2026-03-02 10:00:02 14.7 2411 0\n",
        "[10:00:00] power=47.5W sm=2502MHz util=96%\n[10:00:02] power=14.7W sm=2411MHz util=0%\n",
        "2026/03/02 10:00:00.000, 47.50 W, 2502 MHz, 96 %\n2026/03/02 10:00:02.000, 14.70 W, 2411 MHz, 0 %\n",
    ],
    ids=["query-gpu", "home-made", "spreadsheet", "milliwatts", "markdown", "spaces", "labels", "noheader"],
)
def test_power_logs(gpus, text):
    (gpu,) = gpus(text)
    assert [figure for row in figures(gpu) for figure in row] == pytest.approx([47.5, 2502, 96, 14.7, 2411, 0])
    assert gpu.samples[1].t_s - gpu.samples[0].t_s == 2


def test_a_log_of_two_machines_side_by_side(gpus):
    found = gpus("t,head_power_w,worker_power_w\n0,47.5,46\n")
    assert [(gpu.info.host, gpu.samples[0].power_w) for gpu in found] == [("head", 47.5), ("worker", 46)]


@pytest.mark.parametrize(("offsets_ms", "count"), [((0, 4, 9), 3), ((0,), 1)])
def test_gpus_listed_in_turn_without_an_index_are_told_apart_by_their_times(gpus, offsets_ms, count):
    rows = (f"2026/03/02 10:00:0{s}.{ms:03}, {100 + ms} W\n" for s in range(4) for ms in offsets_ms)
    found = gpus("timestamp, power.draw [W]\n" + "".join(rows))
    assert [[s.power_w for s in gpu.samples] for gpu in found] == [[100 + ms] * 4 for ms in offsets_ms[:count]]


def test_repeated_dcgm_scrapes_of_two_hosts(gpus):
    found = gpus(dcgm(60) + dcgm(70), dcgm(30, "node-b"))
    assert [(gpu.info.host, [s.power_w for s in gpu.samples]) for gpu in found] == [
        ("node-a", [60, 70]),
        ("node-b", [30]),
    ]
