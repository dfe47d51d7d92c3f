import pytest

from perwatt.net.http import address_of
from perwatt.net.url import parse_url
from perwatt.records.errors import InputError
from perwatt.router.config import backend_url


@pytest.mark.parametrize(
    ("text", "host", "port", "authority"),
    [
        (" localhost:8000/v1\n", "localhost", 8000, "localhost:8000"),
        ("HTTPS://LLM.example", "llm.example", 443, "llm.example"),
        ("http://user:pass@[::1]:81", "::1", 81, "[::1]:81"),
        ("bücher.example", "xn--bcher-kva.example", 80, "xn--bcher-kva.example"),
    ],
)
def test_a_url_gives_its_host_and_port(text, host, port, authority):
    url = parse_url(text)
    assert (url.host, url.port, url.authority) == (host, port, authority)


@pytest.mark.parametrize("text", ["", "localhost:0", "localhost:65536", "h:x", "ftp://h", "[::1", "a b"])
def test_every_reader_refuses_the_same_urls(text):
    assert parse_url(text) is None
    for read in (address_of, backend_url):
        with pytest.raises(InputError):
            read(text)
