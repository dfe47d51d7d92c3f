"""What the router reads in a request: its tenant, its prompt's length and prefix, its priority and its pace."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from perwatt.engines.known import ENGINES
from perwatt.pace.rule import REQUEST_FIELD, period_of
from perwatt.router.config import PriorityRule, RouterConfig
from perwatt.router.prefixes import NO_PREFIX, Prefix, prefix_of_json
from perwatt.router.wire import Request

BYTES_PER_TOKEN = 4
MEDIA_TOKENS = 512  # an image or a sound, whatever the size of its encoding
MAX_WALKED_BYTES = 1 << 20  # a larger prompt is long whatever it holds, and walking it would stall every stream
# A request is read before its replica is chosen, so every engine's spelling counts.
PRIORITY_HEADERS = tuple(spec.priority_header for spec in ENGINES.values() if spec.priority_header)
_PACE_FIELDS = [spec.pacing.request_field for spec in ENGINES.values() if spec.pacing]

# The last part of each path on which an engine runs the model. Other paths skip the window and the queue.
_INFERENCE = frozenset(
    b"completions completion embeddings embedding responses messages generate infill invocations rerank reranking "
    b"score classify pooling transcriptions translations".split()
)
_GENERATING = frozenset(b"completions completion responses messages generate infill invocations".split())
# In the order in which a template writes them.
_PROMPT_FIELDS = ("tools", "system", "instructions", "text", "messages", "prompt", "input", "input_ids")
_CACHE_FIELDS = ("model", "cache_salt")  # prompts share a cache only where these are equal
_MEDIA_FIELDS = frozenset(["image_url", "video_url", "audio_url", "input_audio", "image_embeds", "source", "file"])
_MEDIA_SIGN = b"base64"
_KEY_SALT = os.urandom(16)
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_UNREADABLE = (ValueError, RecursionError)


@dataclass(slots=True)
class Reading:
    tenant: str = ""
    prompt_tokens: int = 0
    own_priority: int | None = None  # the client's, where it stays
    given_priority: str | int | None = None  # by a rule
    rewrite: bool = False  # its priority
    prefix: Prefix = NO_PREFIX
    session: int | None = None
    streams: bool = True
    pace_s: float = 0.0
    given_pace: bool = False  # by its tenant's entry

    def rank(self, priorities: Mapping[str, int]) -> int:
        """Its place among its tenant's waiting requests, lowest first."""
        priority = self.given_priority if self.own_priority is None else self.own_priority
        if isinstance(priority, str):
            return -1 if priority == "high" else 1
        return (priority or 0) * -priorities.get("high", 0)


def runs_the_model(method: bytes, path: bytes) -> bool:
    return method == b"POST" and path.rstrip(b"/").rpartition(b"/")[2] in _INFERENCE


def generates(path: bytes) -> bool:
    return path.rstrip(b"/").rpartition(b"/")[2] in _GENERATING


def tenant_of(named: Mapping[bytes, bytes]) -> str:
    if name := named.get(b"x-tenant", b"").strip():
        return name.decode(errors="replace")
    key = named.get(b"authorization") or named.get(b"x-api-key") or named.get(b"api-key")
    # No header holds a line break, so no name can pass for a key's digest.
    return "\n" + hashlib.blake2s(key, key=_KEY_SALT).hexdigest() if key else ""


def read_request(request: Request, config: RouterConfig, *, recording: bool = False) -> Reading:
    reading = Reading(tenant := tenant_of(request.named))
    pace_s = config.tenants[tenant].pace_s if tenant in config.tenants else None
    by_length, by_prefix = bool(config.rules) or config.chosen_policy == "length", recording or config.follows_prefixes
    if not (by_length or by_prefix or config.override_priority or config.max_in_flight or pace_s is not None):
        return reading
    if session := request.named.get(b"x-session-id", b"").strip():
        reading.session = hash((tenant, session))
    try:
        fields = _decode_fields(request.body)
        parts = [fields[name] for name in _PROMPT_FIELDS if name in fields]
        # Walking a prompt costs more than all else. Its size will do, except for a threshold, an image or a recording.
        walk = by_length or recording or _MEDIA_SIGN in request.body
        reading.prompt_tokens = sum(map(_prompt_tokens if walk else _tokens_by_size, parts))
    except _UNREADABLE:  # it is the engine's to refuse, in its own words
        reading.prompt_tokens = len(request.body) // BYTES_PER_TOKEN
        return reading
    reading.streams = bytes(fields.get("stream", b"")) == b"true"
    if by_prefix:
        start = hash(tuple(bytes(fields.get(name, b"")) for name in _CACHE_FIELDS))
        reading.prefix = prefix_of_json(b"".join(parts), reading.prompt_tokens, start)
    _read_priority(reading, request, fields, config)
    pace_field = next((name for name in _PACE_FIELDS if name in fields), _PACE_FIELDS[0])
    if isinstance(extras := _extras_in(fields, pace_field), dict):
        own_s = period_of(_decoded(extras.get(REQUEST_FIELD, b""), float), -1.0)
        reading.given_pace = pace_s is not None and (own_s < 0 or config.override_pace)
        reading.pace_s = (pace_s or 0.0) if reading.given_pace else max(own_s, 0.0)
    return reading


def _read_priority(reading: Reading, request: Request, fields: dict[str, msgspec.Raw], config: RouterConfig) -> None:
    in_header = next(filter(None, map(request.named.get, PRIORITY_HEADERS)), None)
    sent = in_header or bytes(fields.get("priority", b"null"))
    if sent != b"null" and not config.override_priority:
        reading.own_priority = _decoded(sent, int)
        return
    model, rules = _decoded(fields.get("model", b""), str), config.rules
    given = next((r.priority for r in rules if _applies(r, reading.tenant, reading.prompt_tokens, model)), None)
    if given is None and any(rule.priority != "high" for rule in rules):
        given = 0  # SGLang ranks a request with no priority below even a low one
    reading.given_priority, reading.rewrite = given, given is not None or sent != b"null"


def priority_number(priority: str | int | None, priorities: Mapping[str, int]) -> int | None:
    """In the engine's own sign. None for an engine that has no priority."""
    if not priorities:
        return None
    return priorities[priority] if isinstance(priority, str) else priority


def with_priority(body: bytes | bytearray, priority: str | int | None, priorities: Mapping[str, int]) -> bytes:
    """The body with this priority in place of any other. Other values keep their bytes."""
    fields: dict[str, Any] = _decode_fields(body)
    fields.pop("priority", None)
    if (number := priority_number(priority, priorities)) is not None:
        fields["priority"] = number
    return msgspec.json.encode(fields)


def with_pace(body: bytes | bytearray, pace_s: float, pace_field: str) -> bytes:
    fields: dict[str, Any] = _decode_fields(body)
    fields[pace_field] = (_extras_in(fields, pace_field) or {}) | {REQUEST_FIELD: round(pace_s * 1000, 3)}
    return msgspec.json.encode(fields)


def _extras_in(fields: dict[str, Any], name: str) -> dict[str, Any] | None:
    """None where they are no object, which the engine will refuse."""
    extras = fields.get(name, b"null")
    return {} if bytes(extras) == b"null" else _decoded(extras, dict[str, msgspec.Raw])


def _applies(rule: PriorityRule, tenant: str, tokens: int, model: str | None) -> bool:
    fits = (rule.below is None or tokens < rule.below) and (rule.above is None or tokens > rule.above)
    return fits and rule.tenant in (None, tenant) and rule.model in (None, model)


def _decoded(raw: bytes | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(raw, type=kind)
    except _UNREADABLE:
        return None


def _prompt_tokens(raw: msgspec.Raw) -> int:
    return _tokens_by_size(raw) if len(raw) > MAX_WALKED_BYTES else round(_estimate(msgspec.json.decode(raw)))


def _tokens_by_size(raw: msgspec.Raw) -> int:
    """Python's `json` writes each character beyond ASCII as an escape of six bytes. Its UTF-8 is what counts."""
    text = bytes(raw)
    sample = text[:MAX_WALKED_BYTES]
    saved = 0
    if b"\\u" in sample:
        escapes = sample.count(b"\\u")
        saved = (
            3 * escapes + sample.count(b"\\u0") + sample.count(b"\\ud")
        )  # These two ranges take two bytes, not three.
    return round(len(text) * (1 - saved / len(sample))) // BYTES_PER_TOKEN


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
