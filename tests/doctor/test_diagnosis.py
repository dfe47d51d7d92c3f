"""The verdict and the table of readings."""

import pytest

from perwatt.doctor.consult import Question, gather
from perwatt.doctor.diagnosis import diagnosis_of
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.files import read_paths
from perwatt.records.gpu import Gpu, GpuHistory, GpuSample


def test_idle_readings_and_those_of_unknown_load_stay_out_of_the_means_under_load():
    readings = [(12, 0, 200), (14, 0, 200), (13, None, 200), (44, 96, 2500), (46, 96, 2500)]
    samples = [GpuSample(t_s=0, power_w=w, utilization_pct=busy, sm_clock_mhz=mhz) for w, busy, mhz in readings]
    reading = read_paths([])
    reading.machines = [Evidence(gpus=[GpuHistory(info=Gpu(uuid="", name="NVIDIA GB10", host=""), samples=samples)])]
    diagnosis = diagnosis_of(reading)
    (gpu,) = diagnosis.gpus
    assert (gpu.power_w, gpu.utilization_pct, gpu.sm_clock_mhz) == (45, 96, 2500)
    assert (gpu.idle_power_w, gpu.idle_readings) == (13, 2)
    assert "45 W" in next(each.evidence for each in diagnosis.findings if each.code == "not-capped")


@pytest.mark.parametrize(("tokens_per_s", "answer"), [(30, "memory bandwidth is"), (0.5, "neither")])
def test_a_question_about_ceilings_opens_with_its_answer(tokens_per_s, answer):
    question = Question(model="qwen3-8b", card="a10", tokens_per_s=tokens_per_s)
    assert answer in diagnosis_of(gather(question, print)).verdict
