"""Counting a text's tokens without generating: by the server's /tokenize, else by the model's tokenizer."""

from collections.abc import Callable
from typing import Any

from perwatt.client.server import Server
from perwatt.client.tokenizer import load_tokenizer, tokenizer_at_hand
from perwatt.engines.known import spec_of
from perwatt.net.http import ask

TIMEOUT_S = 5.0


def tokenize(server: Server, body: dict[str, Any]) -> int | None:
    reply = ask(server.address, "/tokenize", {"model": server.model} | body, timeout_s=TIMEOUT_S)
    count = len(reply["tokens"]) if isinstance(reply.get("tokens"), list) else None
    count = reply.get("count") or count
    return count if isinstance(count, int) and count > 0 else None


def text_counter(server: Server) -> Callable[[str], int | None] | None:
    """A function that counts bare text, or None where there is no way to."""
    # vLLM and SGLang take `prompt`. llama.cpp takes `content`, and answers `prompt` with an empty list.
    ways = [("prompt", {"add_special_tokens": False}), ("content", {})]
    expected = spec_of(server.kind).tokenize_field
    for key, options in sorted(ways, key=lambda way: way[0] != expected):
        if tokenize(server, {key: "time"} | options):
            return lambda text: tokenize(server, {key: text} | options)
    return load_tokenizer(server.tokenizer) if server.tokenizer else tokenizer_at_hand(server.model)
