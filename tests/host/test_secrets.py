import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.host.files import read_json, write_json
from perwatt.host.secrets import Redactor, alike, redact, secrets_of_command, secrets_within
from perwatt.net.http import address_of
from perwatt.records.errors import InputError
from perwatt.records.load import RequestClass
from perwatt.records.secret import Secret
from perwatt.records.study import Study, Target
from perwatt.study.secrets import with_secrets_from_environment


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
    assert " ".join(Redactor().command(command.split())) == (written or command)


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


KEY = "zq81Lm4vT09xw"


@pytest.mark.parametrize(
    ("words", "variable"),
    [
        ([f"CACHE_URL=rediss://:{KEY}@cache:6380/2"], "CACHE_URL"),
        ([f"https_proxy=http://{KEY}@proxy"], "https_proxy"),
        ([f"DB=postgres://app:p@ss/{KEY}@db/x"], "DB"),
        ([f"WHATEVER={KEY}"], "WHATEVER"),
        ([f"UPSTREAM=correct horse battery {KEY}"], "UPSTREAM"),
        ([f"VLLM_PLUGIN_THING={KEY}"], "VLLM_PLUGIN_THING"),
        ([f"TRACE_HEADERS=x-team={KEY},x-set=a"], "TRACE_HEADERS"),
        ([f"HOOK=https://chat.example/hooks/{KEY}"], "HOOK"),
        (["docker", "run", "-e", f"license={KEY}", "image"], "license"),
        (["docker", "run", f"--env=PGPASSWORD={KEY}", "image"], "PGPASSWORD"),
        (["serve", "--admin-api-key", KEY], "ADMIN_API_KEY"),
        (["serve", "--plugin-thing", KEY], "PLUGIN_THING"),
        (["serve", f"--otlp-endpoint=https://{KEY}@traces"], "OTLP_ENDPOINT_LOGIN"),
        (["serve", "--header", f"Authorization: Bearer {KEY}"], "AUTHORIZATION"),
        (["serve", "--kv-config", json.dumps({"extra": {"url": "redis://h", "authToken": KEY}})], "AUTHTOKEN"),
        (["serve", "--kv-config", json.dumps({"credentials": {"second": KEY}})], "SECOND"),
        (["serve", "--kv-config", json.dumps({"thing": KEY})], "THING"),
        (["serve", "--loader", f"{{'access_token': '{KEY}'}}"], "ACCESS_TOKEN"),
        (["serve", "--loader.client_secret", KEY], "LOADER_CLIENT_SECRET"),
        (["serve", f"https://store/m.gguf?sv=1&sig={KEY}"], "SIG"),
    ],
)
def test_a_secret_is_kept_out_and_its_variable_brings_it_back(words, variable, monkeypatch):
    ((name, value),) = [
        (piece.variable, piece.value) for word in Redactor().split(words) for piece in word if isinstance(piece, Secret)
    ]
    stored = Study(engine=Target(command=Redactor().command(words)), workload={})
    assert (name, KEY in str(stored)) == (variable, False)
    with pytest.raises(InputError, match=f"Set {variable} "):
        with_secrets_from_environment(stored, "")
    monkeypatch.setenv(variable, value)
    assert with_secrets_from_environment(stored, "").engine.command == tuple(words)
    assert KEY not in Redactor(secrets_of_command(words)).quotation(f"the engine logs {KEY}.")


@pytest.mark.parametrize(
    "command",
    [
        "HF_HUB_DISABLE_IMPLICIT_TOKEN=true USE_AUTH=0 HF_TOKEN_PATH=/srv/token MAX_NEW_TOKEN=4096 vllm serve M",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True,max_split_size_mb:512 TORCH_CUDA_ARCH_LIST='8.0;9.0+PTX' x",
        "CUDA_VISIBLE_DEVICES=GPU-5f1c2a9e-77b3-4c1d-9e20-0a1b2c3d4e5f NCCL_IB_HCA=mlx5_0:1 SITE=prod-eu-west-1 x",
        "HF_ENDPOINT=https://mirror.example/hf TZ=Europe/Oslo no_proxy=localhost,.corp STORE=cache:6379 x",
        "OTEL_RESOURCE_ATTRIBUTES=service.name=chat,env=prod vllm serve M",
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp.json HF_TOKEN='${HF_TOKEN}' WEIGHTS=org/M-8B-2507 x org/M-8B-2507",
        "vllm serve sk-learn-helper-for-beginners --served-model-name hf_model sk-hynix-assistant-large-v3",
        "vllm serve M --revision 3f2a9c41d07be55812aa6b0c9d1e7f3348c2b6aa --ssl-keyfile /k.pem --lora-modules a=org/b",
        "vllm serve M --chat-template \"{% set token = 'x' %}Your password: none of ours. Bearer bonds, api_key=here\"",
        'vllm serve M --hf-overrides \'{"architectures": ["Qwen2_5_VLForConditionalGeneration"], "eos_token": "end"}\'',
        'vllm serve M --config \'{"kv_connector": "LMCacheConnectorV1", "tool_token": "<|tool|>"}\'',
        "llama-server --override-kv tokenizer.ggml.add_bos_token=bool:false -m /m/0123456789abcdef0123.gguf",
        "docker run --gpus device=0 --ulimit memlock=-1 --rm vllm/vllm-openai:v1@sha256:0123456789abcdef0123 M",
    ],
)
def test_harmless_words_stay_as_they_are(command):
    words = shlex.split(command)
    assert Redactor(secrets_of_command(words)).split(words) == [[word] for word in words]


@pytest.mark.parametrize(
    "text",
    [
        "0.25 joules per token: 3 ms",
        "Unexpected token: '<'",
        "Basic arithmetic",
        "a password: ask.",
        "key=5",
        "less energy per token: `perwatt bench`",
        "a token: gpu.clock=990",
    ],
)
def test_prose_stays_as_it_is(text):
    assert redact(text) == text


@pytest.mark.parametrize("login", ["me:pw", "me:p%40ss-word", "tok"])
def test_a_login_is_hidden_as_a_server_would_quote_it(login):
    redactor = Redactor(secrets_within([url := f"http://{login}@host"]))
    sent = address_of(url).headers["Authorization"]
    assert redactor.quotation(f"refused {sent}") == "refused Basic <redacted>"


def test_a_study_that_was_stored_under_other_rules_is_still_the_same():
    stored = ["USE_TOKEN=<redacted>", "THING=a1", "serve", "--x", "a password: <redacted> b"]
    assert alike(stored, ["USE_TOKEN=1", "THING=<redacted>", "serve", "--x", "a password: no. b"])
    assert not alike(stored, ["USE_TOKEN=1", "THING=a2", "serve", "--x", "a password: no. b"])
    in_line = ["docker", "run", "-e", "PHRASE=one two three", "image"]
    assert alike(in_line, ["PHRASE=<redacted>", "docker", "run", "-e", "PHRASE", "image"])
    assert not alike(in_line, ["OTHER=<redacted>", "docker", "run", "-e", "OTHER", "image"])


@given(st.lists(st.text("aA1=:@/-_ \"'{}[],$", max_size=25), max_size=5))
def test_the_pieces_of_any_command_make_it_up_again(words):
    pieces = Redactor().split(words)
    assert ["".join(p if isinstance(p, str) else p.value for p in word) for word in pieces] == words


def test_a_redactor_knows_only_its_own_secrets_and_a_secret_does_not_print():
    secret = Secret("KEY", "open_sesame77x")
    assert Redactor([secret]).text("got open_sesame77x") == "got <redacted>"
    assert redact("got open_sesame77x") == "got open_sesame77x"
    assert "sesame" not in f"{secret} {Target(secrets=(secret,))}"


def test_a_passphrase_of_plain_words_is_a_secret():
    assert Redactor().command(["UPSTREAM=correct horse battery staple", "x"]) == ("UPSTREAM=<redacted>", "x")
