import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.hardware.ceilings import compute_step_s, memory_step_s
from perwatt.hardware.gpus import find_profile, profile_names
from perwatt.hardware.models import MODELS
from perwatt.sim.step import StepConfig, StepModel

gpus = st.sampled_from(profile_names()).map(find_profile)
models = st.sampled_from(list(MODELS.values()))
shares = st.floats(0.15, 1)


@st.composite
def steps(draw):
    decodes, tokens = draw(st.integers(1, 500)), draw(st.sampled_from([0, 1, 300, 8000]))
    return decodes, decodes * draw(st.integers(1, 9000)), int(tokens > 0), tokens, tokens**2 / 2


@given(gpus, models, steps(), shares, shares, st.booleans())
def test_a_lower_limit_never_runs_faster_and_is_kept_while_the_clock_can_fall(gpu, model, step, a, b, overlap):
    limits = sorted([a * gpu.power_limit_w, b * gpu.power_limit_w])
    low, high = (
        StepModel(StepConfig(gpu=gpu, model=model, power_limit_w=w, overlap=overlap)).cost(*step) for w in limits
    )
    assert low.seconds >= high.seconds * (1 - 1e-12)
    assert low.clock_mhz <= high.clock_mhz * (1 + 1e-12)
    assert low.watts <= limits[0] * (1 + 1e-9) or low.clock_mhz == gpu.min_clock_mhz


@given(gpus, models, steps(), shares)
def test_a_locked_clock_is_never_passed_and_never_faster(gpu, model, step, share):
    free = StepModel(StepConfig(gpu=gpu, model=model)).cost(*step)
    locked = StepModel(StepConfig(gpu=gpu, model=model, clock_mhz=share * gpu.max_clock_mhz)).cost(*step)
    assert locked.clock_mhz <= share * gpu.max_clock_mhz * (1 + 1e-12)
    assert locked.seconds >= free.seconds * 0.995  # a lock adds a clock to interpolate from


@given(gpus, models, st.integers(1, 4000))
def test_no_step_beats_the_datasheet(gpu, model, tokens):
    step = StepModel(StepConfig(gpu=gpu, model=model))
    assert step.cost(1, 100).seconds > memory_step_s(gpu, model)
    assert step.cost(tokens, tokens).seconds > compute_step_s(gpu, model, tokens=tokens)


# From the tokens-per-watt sweep (MIT): Qwen3-8B on an H100 SXM, 32 streams of 32 tokens in and 512 out.
@pytest.mark.parametrize(
    ("limit_w", "step_ms", "watts", "mhz"), [(700, 7.15, 524, 1980), (345, 7.76, 345, 1290), (200, 14.02, 206, 345)]
)
def test_the_h100_profile_gives_the_measured_decode_step(limit_w, step_ms, watts, mhz):
    setup = StepConfig(gpu=find_profile("h100-sxm"), model=MODELS["qwen3-8b"], power_limit_w=limit_w)
    cost = StepModel(setup).cost(32, 32 * 288)
    assert (cost.seconds * 1000, cost.watts, cost.clock_mhz) == pytest.approx((step_ms, watts, mhz), rel=0.08)


def test_a_padded_batch_reads_the_experts_of_its_graphs_size():
    step = StepModel(StepConfig(gpu=find_profile("h200"), model=MODELS["qwen3-30b-a3b"]))
    # The H200's step logs.
    measured_ms = {1: 4.18, 2: 5.03, 3: 6.54, 4: 6.55, 5: 9.15, 8: 9.27, 9: 12.43}
    assert {n: 1000 * step.cost(n, 570 * n).seconds for n in measured_ms} == pytest.approx(measured_ms, rel=0.05)


def test_whole_experts_on_each_gpu_make_a_small_batch_wait_for_the_busiest():
    def seconds(batch, **layout):
        config = StepConfig(gpu=find_profile("h100-sxm"), model=MODELS["mixtral-8x7b"], tensor_parallel=8, **layout)
        return StepModel(config).cost(batch, batch).seconds

    assert seconds(1, expert_parallel=True) > 1.2 * seconds(1)
    assert seconds(128, expert_parallel=True) == pytest.approx(seconds(128))
