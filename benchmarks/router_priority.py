"""Chats behind long documents on real vLLM, sent by the official SDK, which is never told of priority.

python -m benchmarks.router_priority -- vllm serve MODEL --max-num-batched-tokens 256 --scheduling-policy priority
"""

import asyncio
import sys
import time

import openai

from benchmarks.loopback import route, started
from perwatt.client.filler import words


async def first_token_s(client, model, text, at_s):
    await asyncio.sleep(at_s)
    began_s, times = time.monotonic(), []
    messages = [{"role": "user", "content": text}]
    async for _ in await client.chat.completions.create(model=model, messages=messages, max_tokens=8, stream=True):
        times.append(time.monotonic() - began_s)
    return times[0]


async def measure(name, url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        model = (await client.models.list()).data[0].id
        await first_token_s(client, model, "Hello.", 0)
        documents = [first_token_s(client, model, " ".join(words(f"{name} {n}", 1000)), 0) for n in range(8)]
        chats = [first_token_s(client, model, f"What is {at_s} and 2?", at_s) for at_s in (1, 4, 7, 10)]
        times = await asyncio.gather(*documents, *chats)
    print(f"| {name} | {max(times[8:]):.1f} s | {max(times[:8]):.1f} s |", flush=True)


def main():
    with started(*sys.argv[sys.argv.index("--") + 1 :]) as vllm, route([vllm], "--priority-below", 256) as router:
        print("| Sent | Worst chat TTFT | Worst document TTFT |\n|---|---|---|")
        asyncio.run(measure("to vLLM", vllm.url))
        asyncio.run(measure("through the router", router.url))


if __name__ == "__main__":
    main()
