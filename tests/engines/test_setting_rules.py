import pytest

from perwatt.engines.defaults import default_value, is_default
from perwatt.engines.setting_rules import changes_text, gpus_needed, inert, invalid
from perwatt.records.gpu import Gpu
from perwatt.records.load import RequestClass
from perwatt.records.rig_facts import RigFacts

STEP, SLOTS = "engine.max-num-batched-tokens", "engine.max-num-seqs"
POLICY, SENDER = {"engine.scheduling-policy": "priority"}, {"client.chat.priority": "high"}


def vllm(flags=None, gpu=None, gib=80, **more):
    gpus = [Gpu(uuid="u", name=gpu, host="h", memory_bytes=gib * 2**30)] if gpu else []
    fields = {"command": ("vllm", "serve", "m"), "priorities": {"high": -1, "low": 1}, "version": "0.30.0"}
    return RigFacts(engine="vllm", flags=flags or {}, gpus=gpus, **fields | more)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (vllm(gpu="NVIDIA H100"), 8192),
        (vllm(gpu="NVIDIA A100-SXM4-80GB"), 2048),
        (vllm(gpu="NVIDIA B200", gib=179), 16384),
        (vllm(gpu="NVIDIA GB10", gib=119), 8192),
        (vllm(gpu="NVIDIA GB10", gib=119, version="0.35.0"), 2048),
        (vllm({"max-num-batched-tokens": "4K"}, "NVIDIA H100"), 4096),
        (vllm(), None),
        (vllm(gpu="NVIDIA H100", command=()), None),
    ],
)
def test_the_default_step_follows_the_gpu_the_version_and_the_command(facts, expected):
    assert default_value(STEP, facts) == expected


def test_a_value_is_the_default_only_where_that_is_known():
    assert is_default("engine.max_num_seqs", 32, vllm({"max-num-seqs": "32"}))
    assert is_default("engine.scheduling-policy", "fcfs", vllm())
    assert is_default("engine.enforce-eager", "unset", vllm())
    assert not is_default("engine.enforce-eager", "unset", vllm({"enforce-eager": True}))
    assert not is_default("engine.stream-interval", True, vllm())
    assert not is_default(STEP, 2048, vllm())


@pytest.mark.parametrize(
    ("settings", "facts", "word"),
    [
        ({STEP: 256}, vllm({"max-num-seqs": "512"}), "at least"),
        ({SLOTS: 4096}, vllm(gpu="NVIDIA A10", gib=23), "at least"),
        ({STEP: 512}, vllm(gpu="NVIDIA H100", version="0.10.2"), "at least"),
        ({STEP: 512, "engine.enable-chunked-prefill": False}, vllm({"max-model-len": "4096"}), "chunked"),
        ({"engine.long-prefill-token-threshold": 8192}, vllm({"max-model-len": "4096"}), "above"),
        ({"engine.async-scheduling": True}, vllm({"speculative-config": '{"method": "ngram"}'}), "ngram"),
        ({"engine.swap-space": 0}, vllm(), "removed"),
        ({"layout.tensor-parallel": 2}, vllm(gpu="NVIDIA H100"), "GPUs"),
    ],
)
def test_settings_that_vllm_refuses_are_known_without_a_start(settings, facts, word):
    assert word in invalid(settings, facts)


@pytest.mark.parametrize(
    ("settings", "facts"),
    [
        ({STEP: 512}, vllm(gpu="NVIDIA H100")),  # it cuts its own 1,024 sequences down to the step
        ({STEP: 256, SLOTS: "unset"}, vllm({"max-num-seqs": "512"})),
        ({"engine.swap-space": 0}, vllm(version="0.10.2")),
        ({"engine.swap-space": "unset"}, vllm({"swap-space": "0"})),
        ({"engine.long-prefill-token-threshold": 64}, vllm({"max-model-len": "-1"})),
        ({"engine.async-scheduling": True}, vllm({"speculative-config": "{not json"})),
    ],
)
def test_settings_that_may_start_are_left_to_the_engine(settings, facts):
    assert invalid(settings, facts) is None


def test_priority_does_nothing_without_its_companion():
    silent, sending = {"chat": RequestClass()}, {"chat": RequestClass(fields={"priority": -1})}
    assert inert(SENDER, vllm()) == set(SENDER)
    assert inert(SENDER, vllm({"scheduling-policy": "priority"})) == set()
    assert inert(SENDER, vllm(command=())) == set()  # a running server may schedule by priority
    assert inert(POLICY, vllm(), silent) == set(POLICY)
    assert inert(POLICY, vllm(), sending) == set()
    assert inert(POLICY | SENDER, vllm(), silent) == set()


def test_a_window_is_idle_only_under_another_policy():
    assert inert({"router.window": "3ms"}, vllm()) == set()
    assert inert({"router.window": "3ms", "router.policy": "round-robin"}, vllm()) == {"router.window"}


def test_an_unknown_flag_is_taken_to_change_the_text():
    risky = {"engine.kv-cache-dtype": "fp8", "engine.never-heard-of": 1, "env.VLLM_ATTENTION_BACKEND": "X"}
    assert set(changes_text(risky | {"engine.max_num_seqs": 8, "gpu.clock": 900}, vllm())) == set(risky)


def test_sglangs_pipeline_stages_count_among_a_replicas_gpus():
    assert gpus_needed({}, RigFacts(engine="sglang", flags={"tp-size": "2", "pp-size": "2"})) == 4
