"""What the router reads in a request: its tenant, its prompt's length and its priority."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from perwatt.router.config import PriorityRule, RouterConfig
from perwatt.router.wire import Request

BYTES_PER_TOKEN = 4
MEDIA_TOKENS = 512  # an image or a sound, whatever the size of its encoding
MAX_WALKED_BYTES = 1 << 20  # a larger prompt is long whatever it holds, and walking it would stall every stream
PRIORITY_HEADER = b"x-vllm-priority"

# The last part of each path on which an engine runs the model. Other paths skip the window and the queue.
_INFERENCE = frozenset(
    b"completions completion embeddings embedding responses messages generate infill invocations rerank reranking "
    b"score classify pooling transcriptions translations".split()
)
_PROMPT_FIELDS = ("messages", "prompt", "input", "system", "instructions", "tools", "text", "input_ids")
_MEDIA_FIELDS = frozenset(["image_url", "video_url", "audio_url", "input_audio", "image_embeds", "source", "file"])
_KEY_SALT = os.urandom(16)
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_UNREADABLE = (ValueError, RecursionError)


@dataclass(frozen=True, slots=True)
class Reading:
    tenant: str = ""
    prompt_tokens: int = 0
    own_priority: int | None = None  # the client's, where it stays
    given_priority: str | int | None = None  # by a rule
    rewrite: bool = False

    def rank(self, priorities: Mapping[str, int]) -> int:
        """Its place among its tenant's waiting requests, lowest first."""
        priority = self.given_priority if self.own_priority is None else self.own_priority
        if isinstance(priority, str):
            return -1 if priority == "high" else 1
        return (priority or 0) * -priorities.get("high", 0)


def runs_the_model(method: bytes, path: bytes) -> bool:
    return method == b"POST" and path.rstrip(b"/").rpartition(b"/")[2] in _INFERENCE


def tenant_of(named: Mapping[bytes, bytes]) -> str:
    if name := named.get(b"x-tenant", b"").strip():
        return name.decode(errors="replace")
    key = named.get(b"authorization") or named.get(b"x-api-key") or named.get(b"api-key")
    # No header holds a line break, so no name can pass for a key's digest.
    return "\n" + hashlib.blake2s(key, key=_KEY_SALT).hexdigest() if key else ""


def read_request(request: Request, config: RouterConfig) -> Reading:
    tenant, rules = tenant_of(request.named), config.rules
    if not (rules or config.override_priority or config.max_in_flight or config.chosen_policy == "length"):
        return Reading(tenant)
    try:
        fields = _decode_fields(request.body)
        tokens = sum(_prompt_tokens(fields[name]) for name in _PROMPT_FIELDS if name in fields)
    except _UNREADABLE:  # it is the engine's to refuse, in its own words
        return Reading(tenant, len(request.body) // BYTES_PER_TOKEN)
    sent = request.named.get(PRIORITY_HEADER) or bytes(fields.get("priority", b"null"))
    if sent != b"null" and not config.override_priority:
        return Reading(tenant, tokens, own_priority=_decoded(sent, int))
    model = _decoded(fields.get("model", b""), str)
    given = next((rule.priority for rule in rules if _applies(rule, tenant, tokens, model)), None)
    if given is None and any(rule.priority != "high" for rule in rules):
        given = 0  # SGLang ranks a request with no priority below even a low one
    return Reading(tenant, tokens, given_priority=given, rewrite=given is not None or sent != b"null")


def with_priority(body: bytes | bytearray, priority: str | int | None, priorities: Mapping[str, int]) -> bytes:
    """The body with this priority in place of any other, in the engine's own sign. Other values keep their bytes."""
    fields: dict[str, Any] = _decode_fields(body)
    fields.pop("priority", None)
    if priority is not None and priorities:
        fields["priority"] = priorities[priority] if isinstance(priority, str) else priority
    return msgspec.json.encode(fields)


def _applies(rule: PriorityRule, tenant: str, tokens: int, model: str | None) -> bool:
    fits = (rule.below is None or tokens < rule.below) and (rule.above is None or tokens > rule.above)
    return fits and rule.tenant in (None, tenant) and rule.model in (None, model)


def _decoded(raw: bytes | msgspec.Raw, kind: type) -> Any:
    try:
        return msgspec.json.decode(raw, type=kind)
    except _UNREADABLE:
        return None


def _prompt_tokens(raw: msgspec.Raw) -> int:
    return len(raw) // BYTES_PER_TOKEN if len(raw) > MAX_WALKED_BYTES else round(_estimate(msgspec.json.decode(raw)))


def _estimate(value: Any) -> float:
    """Tokens without a tokenizer: four bytes each, and at least one a word."""
    match value:
        case str():
            return max(len(value.encode()) / BYTES_PER_TOKEN, len(value.split()))
        case list() if value and isinstance(value[0], int):
            return len(value)  # token ids
        case list():
            return sum(map(_estimate, value))
        case dict():
            return sum(MEDIA_TOKENS if name in _MEDIA_FIELDS else _estimate(item) for name, item in value.items())
    return 0
