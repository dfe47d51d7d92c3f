"""A router in a thread, and a client plain enough to show each byte."""

import asyncio
import http.client
import json
import socket
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import uvloop

from perwatt.router.config import RouterConfig
from perwatt.router.serve import routing

CHAT = "/v1/chat/completions"


@contextmanager
def router(*backends, record=None, reload=None, **config):
    loop, hurry, faults = uvloop.new_event_loop(), asyncio.Event(), []
    loop.set_exception_handler(lambda _, context: faults.append(context))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    hurry.set()
    urls = tuple(getattr(backend, "url", backend) for backend in backends)
    running = routing(RouterConfig(**{"backends": urls, "port": 0} | config), hurry, record, reload)
    try:
        yield asyncio.run_coroutine_threadsafe(running.__aenter__(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(running.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
    assert faults == []


def chat(words=3, **fields):
    return {"messages": [{"role": "user", "content": "the " * words}], "max_tokens": 2} | fields


def start(url, body=None, headers=None, path=CHAT, method=None):
    """Send a request; `.getresponse()` waits for its reply."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
    return connection


def call(url, *args, **kwargs):
    connection = start(url, *args, **kwargs)
    reply = connection.getresponse()
    reply.body = reply.read()
    connection.close()
    return reply


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30)


def exchange_bytes(url, data):
    """Everything that comes back until the router closes."""
    with connect(url) as client:
        client.sendall(data)
        return client.makefile("rb").read()


def metric(url, name, containing=""):
    lines = call(url, path="/metrics").body.decode().splitlines()
    named = [line for line in lines if line.replace("{", " ").split()[0] == f"perwatt_router_{name}"]
    return sum(float(line.split()[-1]) for line in named if containing in line)


def until(condition):
    ends_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < ends_s
        time.sleep(0.005)
