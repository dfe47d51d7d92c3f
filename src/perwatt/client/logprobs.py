"""Greedy replies as token ids, with the likeliest alternatives at each token. Each engine has its own request."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from perwatt.client.server import Server
from perwatt.engines.known import spec_of
from perwatt.net.http import as_object, ask, fetch
from perwatt.net.loop import run_to_end
from perwatt.records.errors import Crashed, OutOfTime
from perwatt.records.fidelity import Continuation, Logprobs, TokenPrompt

ALTERNATIVES = 20  # the most that vLLM gives by default
STREAMS = 32

Reading = tuple[list[int], list[Logprobs]]


def continuations(
    server: Server, prompts: Sequence[TokenPrompt], tokens: Sequence[int], timeout_s: float
) -> list[Continuation] | None:
    """At most so many tokens after each prompt. None where the server gives no logprobs. Raises Crashed, OutOfTime."""
    if server.kind not in _ENGINES:
        return None
    path, body_for, read = _ENGINES[server.kind]
    try:
        ids = [_token_ids(server, prompt) for prompt in prompts]
        bodies = [{"model": server.model} | body_for(*each) for each in zip(ids, tokens, strict=True)]
        replies = run_to_end(_post_all(server, path, bodies, timeout_s))
        return [Continuation(prompt, *read(reply)) for prompt, reply in zip(ids, replies, strict=True)]
    except (LookupError, TypeError, ValueError, AttributeError):  # The reply is a refusal, or has another shape.
        return None
    except TimeoutError:
        raise OutOfTime("The server gave no logprobs in time.") from None


def _token_ids(server: Server, prompt: TokenPrompt) -> list[int]:
    spec = spec_of(server.kind)
    body: dict[str, Any] = {"messages": prompt}
    if isinstance(prompt[0], int):
        return msgspec.convert(prompt, list[int])
    if spec.template_path:
        body = {spec.tokenize_field: ask(server.address, spec.template_path, body)["prompt"], "add_special": True}
    return msgspec.convert(ask(server.address, "/tokenize", {"model": server.model} | body)["tokens"], list[int])


async def _post_all(server: Server, path: str, bodies: list[dict[str, Any]], timeout_s: float) -> list[dict[str, Any]]:
    turn = asyncio.Semaphore(STREAMS)

    async def post(body: dict[str, Any]) -> Any:
        async with turn:
            return await fetch(server.address, path, msgspec.json.encode(body), timeout_s=timeout_s)

    async with asyncio.timeout(timeout_s):
        replies = await asyncio.gather(*map(post, bodies))
    if broken := next((reply for reply in replies if reply.fault), None):
        raise Crashed(f"A request for logprobs failed: {broken.fault}.")
    return [as_object(bytes(reply.body)) if reply.status == 200 else {} for reply in replies]


def _vllm_body(prompt: list[int], tokens: int) -> dict[str, Any]:
    # A model's own generation_config.json may set a penalty, which would change the pick.
    greedy = {"temperature": 0, "repetition_penalty": 1, "max_tokens": tokens}
    return {"prompt": prompt, "logprobs": ALTERNATIVES, "return_tokens_as_token_ids": True} | greedy


def _read_vllm(reply: dict[str, Any]) -> Reading:
    def number(name: str) -> int:
        return int(name.removeprefix("token_id:"))

    found = reply["choices"][0]["logprobs"]
    tops = [{number(name): float(value) for name, value in (top or {}).items()} for top in found["top_logprobs"]]
    return list(map(number, found["tokens"])), tops


def _sglang_body(prompt: list[int], tokens: int) -> dict[str, Any]:
    greedy = {"temperature": 0, "repetition_penalty": 1, "max_new_tokens": tokens}
    return {"input_ids": prompt, "return_logprob": True, "top_logprobs_num": ALTERNATIVES, "sampling_params": greedy}


def _read_sglang(reply: dict[str, Any]) -> Reading:
    found = reply["meta_info"]
    tops = [{int(entry[1]): float(entry[0]) for entry in top or ()} for top in found["output_top_logprobs"]]
    return [int(entry[1]) for entry in found["output_token_logprobs"]], tops


def _llama_cpp_body(prompt: list[int], tokens: int) -> dict[str, Any]:
    greedy = {"temperature": 0, "repeat_penalty": 1, "n_predict": tokens}
    return {"prompt": prompt, "n_probs": ALTERNATIVES, "return_tokens": True} | greedy


def _read_llama_cpp(reply: dict[str, Any]) -> Reading:
    """It has no entry for a token that ends inside a character, and an empty one for an accepted draft."""
    tokens, entries = list(map(int, reply["tokens"])), list(reply["completion_probabilities"])
    tops = [entries.pop(0)["top_logprobs"] if entries and entries[0]["id"] == token else () for token in tokens]
    return tokens, [{int(each["id"]): float(each["logprob"]) for each in top} for top in tops]


_ENGINES: dict[str | None, tuple[str, Callable[[list[int], int], dict[str, Any]], Callable[[Any], Reading]]] = {
    "vllm": ("/v1/completions", _vllm_body, _read_vllm),
    "sglang": ("/generate", _sglang_body, _read_sglang),
    "llama.cpp": ("/completion", _llama_cpp_body, _read_llama_cpp),
}
