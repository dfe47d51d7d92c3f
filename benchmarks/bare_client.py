"""The least that a streaming client can do on aiohttp, uvloop and msgspec: the yardstick for perwatt's own.

python benchmarks/bare_client.py URL MODEL STREAMS REQUESTS TOKENS
"""

import asyncio
import json
import statistics
import sys
import time

import aiohttp
import msgspec
import uvloop


class Delta(msgspec.Struct):
    content: str | None = None


class Choice(msgspec.Struct):
    delta: Delta


class Usage(msgspec.Struct):
    completion_tokens: int


class Frame(msgspec.Struct):
    choices: list[Choice]
    usage: Usage | None = None


async def main(url, model, streams, requests, tokens):
    body = {
        "model": model,
        "messages": [{"role": "user", "content": "word " * 32}],
        "max_tokens": tokens,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    decode, todo, ttfts, counts = msgspec.json.Decoder(Frame).decode, iter(range(requests)), [], []

    async def stream(session):
        for _ in todo:
            sent, first, rest = time.monotonic(), None, b""
            async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                async for data in response.content.iter_any():
                    now = time.monotonic()
                    *events, rest = (rest + data).split(b"\n\n")
                    for event in events:
                        if event != b"data: [DONE]":
                            frame = decode(event[6:])
                            if first is None and frame.choices and frame.choices[0].delta.content:
                                first = now
            ttfts.append(first - sent)
            counts.append(frame.usage.completion_tokens)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(stream(session) for _ in range(streams)))
    p99 = statistics.quantiles(ttfts, n=100, method="inclusive")[98]
    print(json.dumps({"output_tokens": sum(counts), "ttft_s": {"p99": p99}}))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:3], *map(int, sys.argv[3:])))
