import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.router.config import PriorityRule, RouterConfig, TenantLimits
from perwatt.router.requests import read_request, tenant_of, with_priority
from perwatt.router.wire import Request
from tests.router.harness import call, chat, router
from tests.standins.server import Fault, scripted

BY_LENGTH = RouterConfig(priority_below=100)


def reading(body, config=BY_LENGTH, **named):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    named = {name.replace("_", "-").encode(): value.encode() for name, value in named.items()}
    return read_request(Request(b"POST", b"/", list(named.items()), named, data, True, True), config)


@pytest.mark.parametrize(
    ("options", "high"),
    [
        ({"owned_by": "vllm"}, -1),
        ({"owned_by": "sglang"}, 1),
        ({"owned_by": "llamacpp"}, None),
        ({"owned_by": "someone", "metrics": False}, -1),
    ],
)
def test_short_prompts_get_priority_in_the_engines_own_sign(options, high):
    with scripted(**options) as server, router(server, priority_below=100) as url:
        for body in (chat(10), chat(1000), chat(10, priority=7), chat(10, priority=0)):
            assert call(url, body).status == 200
    assert [seen.body.get("priority") for seen in server.requests] == [high, None, 7, 0]


def test_the_file_can_name_the_engine_and_overrule_the_client():
    rules = (PriorityRule(tenant="paid", priority=5), PriorityRule(above=500, priority="low"))
    config = {"engine": "sglang", "priority_rules": rules, "override_priority": True}
    with scripted() as server, router(server, **config) as url:
        call(url, chat(1000, priority=99), {"X-Tenant": "paid"})
        call(url, chat(1000, priority=99))
        call(url, chat(10, priority=99), {"X-Vllm-Priority": "-99"})
    assert [seen.body["priority"] for seen in server.requests] == [5, -1, 0]
    assert "x-vllm-priority" not in server.requests[2].headers


def test_vllm_also_gets_the_priority_as_a_header_since_one_of_its_routes_drops_the_field():
    script = lambda seen: Fault(200, {}) if seen.method == "POST" else None  # noqa: E731
    with scripted(script=script) as server, router(server, priority_below=100, override_priority=True) as url:
        for words in (10, 1000):
            call(url, chat(words), {"X-Vllm-Priority": "-99"}, "/v1/messages")
    posts = [seen for seen in server.requests + server.others if seen.method == "POST"]
    assert [seen.headers.get("x-vllm-priority") for seen in posts] == ["-1", None]


@pytest.mark.parametrize(
    ("tenant", "sent", "config", "expected"),
    [
        ("chat", None, {}, {"perwatt_pace_ms": 25}),
        ("agent", {"other": "a"}, {}, {"other": "a", "perwatt_pace_ms": 0}),
        ("stranger", None, {}, None),
        ("chat", {"perwatt_pace_ms": 0}, {}, {"perwatt_pace_ms": 0}),
        ("chat", {"perwatt_pace_ms": "bad"}, {}, {"perwatt_pace_ms": 25}),
        ("chat", {"perwatt_pace_ms": 0}, {"override_pace": True}, {"perwatt_pace_ms": 25}),
        ("chat", "no object", {}, "no object"),
        ("chat", None, {"engine": "sglang"}, None),
    ],
)
def test_a_tenant_gets_its_pace_unless_the_request_has_its_own(tenant, sent, config, expected):
    tenants = {"chat": TenantLimits(pace_s=0.025), "agent": TenantLimits(pace_s=0.0)}
    script = lambda seen: Fault(200, {}) if seen.method == "POST" else None  # noqa: E731
    with scripted(script=script) as server, router(server, tenants=tenants, **config) as url:
        call(url, chat(vllm_xargs=sent), {"X-Tenant": tenant})
    assert server.requests[0].body["vllm_xargs"] == expected


def test_a_priority_in_vllms_header_is_the_clients_own():
    read = reading(chat(), x_vllm_priority="3")
    assert (read.rewrite, read.rank({"high": -1}), read.rank({"high": 1})) == (False, 3, -3)


def test_setting_a_priority_leaves_every_other_value_as_it_was_written():
    body = b'{"seed":123456789012345678901234567890,"t":1.10,"p":"\\u00e9","priority":null}'
    assert with_priority(body, "high", {"high": -1}) == body.replace(b"null", b"-1")


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({"prompt": "abcd" * 50}, 50),
        ({"prompt": "a " * 50}, 50),
        ({"prompt": "語" * 40}, 30),  # by its UTF-8, not by its escapes
        ({"prompt": [[1, 2, 3], [4]]}, 4),
        ({"messages": [{"content": [{"text": "abcd"}, {"image_url": {"url": "A" * 100_000}}]}]}, 513),
        ({"prompt": "", "metadata": "a" * 4000}, 0),
    ],
)
def test_a_prompts_length_is_estimated_from_what_the_model_reads(body, tokens):
    assert reading(body).prompt_tokens == tokens


@given(
    st.binary()
    | st.recursive(st.none() | st.text('a é"\ud800') | st.integers(), st.lists).map(lambda v: {"messages": v})
)
def test_any_body_can_be_read(body):
    assert reading(body).prompt_tokens >= 0


@pytest.mark.parametrize(
    "body", [b"[1]", b'{"prompt":' + b"[" * 50_000 + b"]" * 50_000 + b"}", b'{"prompt": "\xff"}'], ids=len
)
def test_a_body_that_cannot_be_read_is_left_to_the_engine(body):
    assert not reading(body).rewrite


def test_the_tenant_is_the_header_and_else_a_digest_of_the_key():
    first, second = (tenant_of({b"authorization": key}) for key in (b"Bearer first", b"Bearer second"))
    assert first != second
    assert "first" not in first
    assert tenant_of({b"authorization": b"Bearer first", b"x-tenant": b"team "}) == "team"


@pytest.mark.parametrize("text", ["Καλημέρα κόσμε ", "今日は良い天気", "🙂🚀 "])
@pytest.mark.parametrize("config", [BY_LENGTH, RouterConfig(policy="affinity")], ids=["walked", "by size"])
@pytest.mark.parametrize("times", [300, 100_000])
def test_escapes_in_the_json_do_not_change_a_prompts_length(text, config, times):
    bodies = [json.dumps({"prompt": text * times}, ensure_ascii=escaped).encode() for escaped in (True, False)]
    expected = len(text.encode()) * times / 4
    assert [reading(body, config).prompt_tokens for body in bodies] == pytest.approx([expected] * 2, rel=0.002)
