"""What a running server is, found without asking it to generate."""

import os
from typing import Any

from msgspec import Struct

from perwatt.client.reply import cause_in
from perwatt.client.tokenizer import load_tokenizer
from perwatt.engines.known import ENGINES, spec_of_owner
from perwatt.host.secrets import Redactor, redactor, secrets_within
from perwatt.net.http import Address, Unreachable, address_of, as_object, ask, call, is_server_error
from perwatt.records.errors import InputError, did_you_mean
from perwatt.records.secret import Secret
from perwatt.records.study import EngineKind


class Dialect(Struct, frozen=True, kw_only=True):
    """The optional request fields that a server takes."""

    usage: bool = True
    running_usage: bool = True
    ignore_eos: bool = True
    limit_field: str = "max_tokens"


class Scale(Struct, frozen=True, kw_only=True):
    """How a server counts a prompt made of our words."""

    template_tokens: int = 0
    tokens_per_word: float = 1.0
    known: bool = True


class Server(Struct, frozen=True, kw_only=True):
    url: str
    model: str
    kind: EngineKind | None = None
    version: str | None = None
    context_tokens: int | None = None  # of one request, prompt and output together
    api_key: str | None = None
    tokenizer: str | None = None
    # What earlier requests showed about the server. A restart may change it, so each probe starts afresh.
    dialects: dict[str, Dialect] = {}  # by API
    scales: dict[str, Scale] = {}
    secrets: tuple[Secret, ...] = ()  # that it has been given, and may quote in an error

    @property
    def redactor(self) -> Redactor:
        return redactor(self.secrets)

    @property
    def address(self) -> Address:
        return address_of(self.url, self.api_key)


def probe(
    url: str,
    *,
    model: str | None = None,
    kind: EngineKind | None = None,
    api_key: str | None = None,
    tokenizer: str | None = None,
    secrets: tuple[Secret, ...] = (),
    timeout_s: float = 10.0,
) -> Server:
    """Raises Unreachable while nothing answers or the model is loading, and InputError where waiting won't help."""
    api_key = (api_key or os.environ.get("OPENAI_API_KEY", "")).strip() or None
    secrets += (*secrets_within([url]), *([Secret("OPENAI_API_KEY", api_key)] if api_key else []))
    address = address_of(url, api_key)
    entry = _model_entry(address, model, timeout_s, secrets)
    spec = ENGINES[kind] if kind else spec_of_owner(entry.get("owned_by"))
    version, context = None, entry.get("max_model_len") or _inside(entry, "meta", "n_ctx")
    if spec:
        info = ask(address, spec.info_path, timeout_s=timeout_s)
        version = info.get(spec.version_key)
        context = (spec.context_keys and _inside(info, *spec.context_keys)) or context
    if tokenizer:
        load_tokenizer(tokenizer)
    return Server(
        url=url,
        model=str(entry["id"]),
        kind=spec.kind if spec else None,
        version=str(version) if version else None,
        context_tokens=context if isinstance(context, int) and context > 0 else None,
        api_key=api_key,
        tokenizer=tokenizer,
        secrets=secrets,
    )


def _model_entry(address: Address, model: str | None, timeout_s: float, secrets: tuple[Secret, ...]) -> dict[str, Any]:
    status, data = call(address, "/v1/models", timeout_s=timeout_s)
    host = address.headers["Host"]
    if status in (401, 403):
        did = "refuses the API key" if "Authorization" in address.headers else "needs an API key"
        raise InputError(f"{host} {did} (HTTP {status}). Set OPENAI_API_KEY.")
    if 300 <= status < 400:
        raise InputError(f"{host} redirects (HTTP {status}), and perwatt follows no redirect. Give the final URL.")
    if is_server_error(status):
        raise Unreachable(f"{host} is not ready: HTTP {status}: {redactor(secrets).quotation(cause_in(data))}")
    listed = as_object(data).get("data") if status == 200 else None
    entries = [e for e in listed if isinstance(e, dict) and e.get("id")] if isinstance(listed, list) else []
    if not entries:
        if model:
            return {"id": model}
        raise InputError(f"{host} lists no model at {address.root}/v1/models. Check the URL, or name one with --model.")
    chosen = next((entry for entry in entries if model in (None, entry["id"])), None)
    if chosen := chosen or next((entry for entry in entries if model == entry.get("root")), None):
        return chosen
    if len(entries) == 1 and (owner := spec_of_owner(entries[0].get("owned_by"))) and owner.answers_to_any_model:
        return entries[0]
    raise InputError(f'{host} does not serve "{model}". {did_you_mean(model, [str(e["id"]) for e in entries[:20]])}')


def _inside(reply: dict[str, Any], outer: str, inner: str) -> Any:
    return reply[outer].get(inner) if isinstance(reply.get(outer), dict) else None
