"""Which requests the router answers itself. The rest go to a replica."""

from urllib.parse import unquote_to_bytes

from perwatt.net.connection import Headers
from perwatt.router.downstream import Downstream
from perwatt.router.exchange import Exchange
from perwatt.router.proxy import Proxy
from perwatt.router.wire import Refusal, Request


def handle(proxy: Proxy, client: Downstream, request: Request) -> None:
    path = unquote_to_bytes(request.target.partition(b"?")[0])
    try:
        own = _own_reply(proxy, request, path)
    except Refusal as refusal:
        own = refusal.reply()
    if own:
        proxy.clients.buffered -= len(request.body)
        client.answer(request, *own)
        return
    client.exchange = exchange = Exchange(proxy, client, request, path)
    exchange.dispatcher.submit(exchange.ticket, exchange.arrived_s)
    proxy.dispatch()


def _own_reply(proxy: Proxy, request: Request, path: bytes) -> tuple[int, Headers, bytes] | None:
    if b".." in path.split(b"/"):
        raise Refusal(400, "bad_request", "A path may not hold `..`.")
    if b"via" in request.named and any(value == proxy.via for _, value in request.headers):
        raise Refusal(508, "loop", "This router is among its own backends.")
    if request.method not in (b"GET", b"HEAD"):
        return None
    if path == b"/metrics":
        return 200, [(b"Content-Type", b"text/plain; version=0.0.4; charset=utf-8")], proxy.scrape()
    if path != b"/health":
        return None
    if proxy.clients.draining:
        raise Refusal(503, "draining", "The router is shutting down.")
    if all(backend.fault for backend in proxy.listed):
        raise Refusal(503, "no_replica", "No replica is healthy.")
    return 200, [], b""
