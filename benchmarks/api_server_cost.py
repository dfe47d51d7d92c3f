"""The CPU time of vLLM's API server for a request, a prompt token, an output token and a streamed chunk.

python benchmarks/api_server_cost.py URL    # of an idle vLLM with one API server and a context of 2,048 or more
"""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

STREAMS = 48
SENTENCE = "The harbour master counted the boats again before the evening tide came in. "


def main(url):
    model = json.load(urlopen(f"{url}/v1/models"))["data"][0]["id"]

    def cpu_s():
        return float(re.search(r"^process_cpu_seconds_total (\S+)", urlopen(f"{url}/metrics").read().decode(), re.M)[1])

    def ask(sentences, tokens, stream):
        body = {"model": model, "messages": [{"role": "user", "content": SENTENCE * sentences}], "temperature": 0}
        body |= {"max_tokens": tokens, "ignore_eos": True, "stream": stream}
        request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
        return urlopen(request, timeout=200).read()

    def each_s(rounds, *request):
        began_s = cpu_s()
        with ThreadPoolExecutor(STREAMS) as pool:
            list(pool.map(lambda _: ask(*request), range(rounds * STREAMS)))
        return (cpu_s() - began_s) / rounds / STREAMS

    # From here on the engine has both prompts cached; the API server still reads each in full.
    short, long = (json.loads(ask(sentences, 1, False))["usage"]["prompt_tokens"] for sentences in (1, 100))
    each_s(1, 1, 1, True)
    request_s, unstreamed_s = each_s(3, 1, 1, True), each_s(3, 1, 1, False)
    prompt_token_s = (each_s(2, 100, 1, True) - request_s) / (long - short)
    token_s = (each_s(1, 1, 65, False) - unstreamed_s) / 64
    chunk_s = (each_s(1, 1, 65, True) - request_s) / 64 - token_s
    print(f"request {request_s * 1e6:.0f} us, prompt token {prompt_token_s * 1e6:.2f} us, ", end="")
    print(f"output token {token_s * 1e6:.0f} us, chunk {chunk_s * 1e6:.0f} us")


if __name__ == "__main__":
    main(sys.argv[1].rstrip("/")) if len(sys.argv) == 2 else sys.exit(__doc__)
