import pytest

from perwatt.records.errors import InputError
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.system.files import read_json, write_json
from perwatt.system.secrets import redact, redact_command


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("--api-key a b --port 1", "--api-key <redacted> <redacted> --port 1"),
        ("--api_key=a -hft b", "--api_key=<redacted> -hft <redacted>"),
        (
            "-e HF_TOKEN=a --env=AWS_SECRET_ACCESS_KEY=b",
            "-e HF_TOKEN=<redacted> --env=AWS_SECRET_ACCESS_KEY=<redacted>",
        ),
        ("HTTPS_PROXY=http://me:pw@proxy", "HTTPS_PROXY=http://<redacted>@proxy"),
        ("vllm serve --hf-token a org/model", "vllm serve --hf-token <redacted> org/model"),
        ("docker run -e HF_TOKEN vllm/x M", None),
        ("--max-num-batched-tokens 8 --tokenizer T --api-key-file keys", None),
    ],
)
def test_only_the_secrets_of_a_command_are_hidden(command, written):
    assert " ".join(redact_command(command.split())) == (written or command)


@pytest.mark.parametrize("text", ["Authorization: Bearer hunter22", "api_key='hunter22'", '{"hf_token": "hunter22"}'])
def test_a_secret_in_a_log_line_is_hidden(text):
    assert "hunter22" not in redact(text)


def test_a_stored_study_has_no_secret_and_still_opens(tmp_path):
    workload = {"main": RequestClass(headers={"X-Api-Key": "k1", "X-Team": "search"})}
    write_json(tmp_path / "study.json", Study(engine=Target(url="http://me:k2@host"), workload=workload))
    stored = read_json(tmp_path / "study.json", Study)
    assert stored.workload["main"].headers == {"X-Api-Key": "<redacted>", "X-Team": "search"}
    assert stored.engine.url == "http://<redacted>@host"


def test_a_stored_study_that_is_not_utf8_gets_a_message(tmp_path):
    (tmp_path / "study.json").write_bytes('{"engine": {"model": "café"}, "workload": {}}'.encode("latin-1"))
    with pytest.raises(InputError, match="Can't read"):
        read_json(tmp_path / "study.json", Study)


@pytest.mark.parametrize("name", ["key", "token", "access_token", "subscription-key", "sig", "X-Amz-Signature"])
def test_a_key_in_a_urls_query_is_hidden_and_the_rest_is_kept(name):
    assert redact(f"http://host/v1?v=2&{name}=hunter22&monkey=1") == f"http://host/v1?v=2&{name}=<redacted>&monkey=1"
