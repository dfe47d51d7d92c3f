import pytest

from perwatt.engines.address import on_loopback
from perwatt.engines.command import parse_command


@pytest.fixture
def command(tmp_path):
    (tmp_path / "vllm.yaml").write_text(
        "uds: /run/llm.sock\nssl_keyfile: k.pem\napi-key: the-real-key\nmax-num-seqs: 48\ndisable-log-stats: false\n"
        "served-model-name: [a, b]\nspeculative-config: {method: ngram, num_speculative_tokens: 3}\n"
    )
    return parse_command(["vllm", "serve", "M", "--config", str(tmp_path / "vllm.yaml"), "--seed", "1"])


def test_a_trial_runs_without_the_files_socket_and_tls_and_with_all_else(command):
    trial = on_loopback(command, 9)
    assert " ".join(trial.words) == (
        "vllm serve M --max-num-seqs 48 --served-model-name a b "
        '--speculative-config {"method":"ngram","num_speculative_tokens":3} --seed 1 --host 127.0.0.1 --port 9'
    )
    assert trial.env == {"VLLM_API_KEY": "the-real-key"}


def test_unset_removes_a_key_of_the_file_and_keeps_the_others(command):
    flags = command.with_settings({"engine.max-num-seqs": "unset"}).flags
    assert flags == {name: value for name, value in command.flags.items() if name not in ("max-num-seqs", "config")}


def test_a_dotted_knob_keeps_the_rest_of_the_files_mapping(command):
    words = command.with_settings({"engine.speculative-config.num_speculative_tokens": 2}).words
    assert words[-2:] == ("--speculative-config", '{"method":"ngram","num_speculative_tokens":2}')
    assert "--config" in words


def test_a_config_file_is_followed_through_a_bind_mount(tmp_path):
    (tmp_path / "c.yaml").write_text("max-num-seqs: 5\n")
    words = f"docker run --mount type=bind,src={tmp_path},target=/c,ro vllm/vllm-openai M --config /c/c.yaml"
    assert parse_command(words.split()).flags["max-num-seqs"] == "5"
