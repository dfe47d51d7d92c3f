"""A small load that shows whether priority reorders requests, and what a short one waits behind long ones."""

import asyncio
from time import monotonic

from perwatt.client.calibrate import calibrate
from perwatt.client.compose import body_for, head_for, packed
from perwatt.client.connections import Connections, Stream
from perwatt.client.once import filler, try_request
from perwatt.client.reply import Reply
from perwatt.client.server import Server
from perwatt.doctor.evidence import Request
from perwatt.doctor.rules.priority_ignored import queue_order
from perwatt.engines.known import ENGINES
from perwatt.net.loop import run_to_end
from perwatt.records.errors import PerwattError
from perwatt.records.load import RequestClass

# Prompts, and tokens in each. Priority shows only in a queue, so the backlog grows until the engine needs a few steps.
ROUNDS = [(8, 640), (28, 640), (48, 1536), (96, 2048)]
SHORT_TOKENS = 48
OUTPUT_TOKENS = 4
HEAD_START_S = 0.25
LAST_ROUND_BEGINS_S = 20.0
TIMEOUT_S = 120.0


def probe_order(server: Server) -> list[Request]:
    """A backlog, then one more prompt of the same length with a high priority, then a short one with none."""
    if error := try_request(server):
        raise PerwattError(f"The probe's first request failed: {error}")
    began, priorities = monotonic(), ENGINES[server.kind or "vllm"].priorities
    for count, tokens in ROUNDS if priorities else ROUNDS[:1]:
        tokens = min(tokens, (server.context_tokens or 1 << 30) * 3 // 4)
        requests = _round(server, count, tokens, priorities.get("high", -1))
        overtook, held = queue_order(requests)
        if overtook or held or monotonic() - began > LAST_ROUND_BEGINS_S:
            break
    return requests


def _round(server: Server, count: int, tokens: int, high: int) -> list[Request]:
    kind = RequestClass()
    (dialect, scale), head = calibrate(server, kind, TIMEOUT_S), head_for(server, kind)
    plan = [(tokens, 0)] * count + [(tokens, high), (SHORT_TOKENS, 0)]
    data = []
    for size, priority in plan:
        messages = filler(max(1, round((size - scale.template_tokens) / scale.tokens_per_word)))
        body = body_for(server.model, "chat", dialect, messages, OUTPUT_TOKENS, hold=True)
        data.append(packed(head, body, {"priority": priority or None}))
    replies, sent = [Reply(redactor=server.redactor) for _ in plan], []

    async def send() -> None:
        connections, began = Connections(server.address), monotonic()
        try:
            for place, reply in enumerate(replies):
                while place == count and monotonic() - began < HEAD_START_S and not any(r.first_s for r in replies):
                    await asyncio.sleep(0.005)
                sent.append(monotonic())
                Stream(connections, data[place], reply, lambda _: None)
            while monotonic() - began < TIMEOUT_S and not all(reply.ended for reply in replies):
                await asyncio.sleep(0.02)
        finally:
            connections.close()

    run_to_end(send())
    now_s = monotonic()
    if replies[count].failure and replies[count].status != 200:
        raise PerwattError(f"The server refused the probe's request with a priority: {replies[count].failure}")
    return [
        Request(sent_s=sent_s, first_token_s=reply.first_s or now_s, prompt_tokens=size, urgency=abs(priority))
        for (size, priority), sent_s, reply in zip(plan, sent, replies, strict=True)
        if reply.status == 200
    ]
