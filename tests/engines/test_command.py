import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.engines.address import on_loopback, public_address
from perwatt.engines.command import parse_command
from perwatt.records.errors import InputError


def parsed(text, kind=None):
    return parse_command(shlex.split(text), kind)


def changed(text, **settings):
    settings = {f"engine.{name.replace('_', '-')}": value for name, value in settings.items()}
    return shlex.join(parsed(text).with_settings(settings).words)


@pytest.mark.parametrize(
    "flag", ["--tensor-parallel-size 2", "--tensor-parallel-size=2", "--tensor_parallel_size 2", "-tp 2", "-tp=2"]
)
def test_a_knob_replaces_its_flag_under_any_spelling(flag):
    assert changed(f"vllm serve M {flag} --seed -1", tensor_parallel_size=4) == (
        "vllm serve M --seed -1 --tensor-parallel-size 4"
    )


@pytest.mark.parametrize(
    ("command", "settings", "expected"),
    [
        ("llama-server -np 2 -m m.gguf", {"parallel": 8}, "llama-server -m m.gguf --parallel 8"),
        ("llama-server --parallel 2 -np 3", {"np": 8}, "llama-server --parallel 8"),
        ("llama-server -nkvo", {"kv_offload": True}, "llama-server --kv-offload"),
        ("llama-server -fa on", {"flash_attn": False}, "llama-server --flash-attn off"),
        ("python -m sglang.launch_server --tp 2", {"tp_size": 1}, "python -m sglang.launch_server --tp-size 1"),
        ("vllm serve M --no-enable-x", {"enable_x": True}, "vllm serve M --enable-x"),
        ("vllm serve M --enable-x", {"enable_x": False}, "vllm serve M --no-enable-x"),
        ("vllm serve M --names a b --seed 1", {"names": "unset"}, "vllm serve M --seed 1"),
        ("vllm serve M --names a b", {"names": "default"}, "vllm serve M --names a b"),
        ("vllm serve M", {"sizes": [1, 2]}, "vllm serve M --sizes 1 2"),
        ("vllm serve M -O3", {"optimization_level": 1}, "vllm serve M --optimization-level 1"),
        ("vllm serve --seed 1 M", {"seed": 2}, "vllm serve M --seed 2"),
        ("vllm serve --enforce-eager M", {"enforce_eager": "unset"}, "vllm serve M"),
        ("vllm serve M --seed 1", {"model": "N"}, "vllm serve N --seed 1"),
        (
            "vllm serve M -sc.method ngram",
            {"speculative_config": {"n": 2}},
            "vllm serve M --speculative-config '{\"n\":2}'",
        ),
        ('vllm serve M --c \'{"a":1,"b":2}\'', {"c.b": 3}, 'vllm serve M --c \'{"a":1,"b":3}\''),
        ("conda run -n vllm vllm serve M -n 2", {"nnodes": 1}, "conda run -n vllm vllm serve M --nnodes 1"),
        (
            "docker run -p 1:8000 -q vllm/x M -q awq",
            {"quantization": "fp8"},
            "docker run -p 1:8000 -q vllm/x M --quantization fp8",
        ),
    ],
)
def test_settings_change_only_their_own_flag(command, settings, expected):
    assert changed(command, **settings) == expected


FLAGS = st.lists(
    st.sampled_from(
        ["-tp 2", "--seed=1", "--seed -3", "--enforce-eager", "--no-enable-x", "--names a b", "--max_num_seqs 4"]
    )
)


@given(FLAGS, st.sampled_from(["tp", "seed", "max-num-seqs", "enable-x"]), st.integers(-5, 99))
def test_a_knob_leaves_every_other_flag_as_it_was(flags, knob, value):
    before = parsed(f"vllm serve M {' '.join(flags)}")
    name = "tensor-parallel-size" if knob == "tp" else knob
    assert parse_command(before.with_flag(knob, value).words).flags == before.flags | {name: str(value)}


def test_a_variable_is_set_where_the_engine_will_see_it():
    assert parsed("A=1 env B=2 vllm serve M").with_settings({"env.A": 5, "env.B": "unset"}).env == {"A": "5", "B": None}
    docker = parsed("docker run -e A=1 --env B=2 vllm/x M").with_settings({"env.A": 5, "env.B": "unset"})
    assert shlex.join(docker.words) == "docker run -e A=5 vllm/x M"


def test_flags_in_a_config_file_count_unless_the_command_overrides_them(tmp_path):
    (tmp_path / "c.yaml").write_text("port: 9001\nmax_num_seqs: 4\napi-key: from-the-file\n")
    command = parsed(f"vllm serve M --config {tmp_path}/c.yaml --max-num-seqs 8")
    assert (public_address(command)[1], command.flags["max-num-seqs"], command.api_key) == (9001, "8", "from-the-file")


@pytest.mark.parametrize(
    ("command", "address"),
    [
        ("vllm serve M", ("0.0.0.0", None)),
        ("llama-server --host 10.0.0.5 --port=81", ("10.0.0.5", 81)),
        ("LLAMA_ARG_PORT=82 llama-server", ("127.0.0.1", 82)),
        ("docker run -dit -p 9090:9090 -p8001:8000 vllm/x M", ("0.0.0.0", 8001)),
        ("docker run -dp 127.0.0.1:8001:7000/tcp vllm/x M --port 7000", ("127.0.0.1", 8001)),
        ("docker run --publish=[::1]:9000-9005:7999-8004 vllm/x M", ("::1", 9001)),
        ("docker run -p 127.0.0.1::8000 vllm/x M", ("127.0.0.1", None)),
        ("sudo docker container run --net=host vllm/x M --port 7000", ("0.0.0.0", 7000)),
    ],
)
def test_the_address_that_clients_use_is_found(command, address):
    assert public_address(parsed(command)) == address


def test_a_trial_listens_on_loopback_only():
    plain = on_loopback(parsed("vllm serve M --host 0.0.0.0 --ssl-keyfile k --uds /s"), 5000)
    assert shlex.join(plain.words) == "vllm serve M --host 127.0.0.1 --port 5000"
    docker = on_loopback(parsed("docker run -P -p 80:8000 -p 90:90 -l traefik.enable=true vllm/x M"), 5000)
    assert shlex.join(docker.words) == "docker run -p 127.0.0.1:5000:8000 vllm/x M --host 0.0.0.0 --port 8000"
    shared = on_loopback(parsed("docker run --network host vllm/x M --host 0.0.0.0"), 5000)
    assert shlex.join(shared.words) == "docker run --network host vllm/x M --host 127.0.0.1 --port 5000"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("./start.sh", "--kind"),
        ("bash -c 'vllm serve M'", "inside a shell string"),
        ("docker run --entrypoint sh vllm/x -c 'vllm serve M'", "inside a shell string"),
        ("docker compose run engine", "docker run"),
        ("docker run -d", "no image"),
    ],
)
def test_a_command_that_cannot_be_changed_is_refused(command, message):
    with pytest.raises(InputError, match=message):
        parsed(command)


def test_a_script_is_taken_once_its_kind_is_named():
    assert parsed("./start.sh", "llama.cpp").with_flag("np", 2).words == ("./start.sh", "--parallel", "2")
