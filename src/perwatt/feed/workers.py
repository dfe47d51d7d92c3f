"""More processes for the HTTP work, where one core is not enough. They hold no state, and end when the job does."""

from collections.abc import Callable, Sequence

from perwatt.feed.sender import Answer, Sender
from perwatt.host.open_files import allow_many_open_files
from perwatt.net.loop import run_to_end, spawn
from perwatt.net.worker import child, parent
from perwatt.records.errors import PerwattError
from perwatt.router.health import Backend


class Worker:
    """A Sender in another process."""

    def __init__(self, urls: Sequence[str], key: str, timeout_s: float, on_answer: Callable[[Answer], None]) -> None:
        self._settings, self._on_answer = (urls, key, timeout_s), on_answer

    def send(self, number: int, replica: int, path: str, body: bytes) -> None:
        self._channel.put(("send", number, replica, path, body))

    def abandon(self, replica: int) -> None:
        self._channel.put(("abandon", replica))

    async def run(self, on_ready: Callable[["Worker"], None]) -> None:
        async with child(__name__) as self._channel:
            self._channel.put(("start", *self._settings))
            async for answer in self._channel.messages(Answer | None):
                if answer is None:
                    on_ready(self)
                else:
                    self._on_answer(answer)
        raise PerwattError("A worker process of the job died. The same command resumes.")


async def _work() -> None:
    channel = await parent()
    async for verb, *given in channel.messages(list):
        if verb == "start":
            urls, key, timeout_s = given
            sender = Sender([Backend(url, index, key) for index, url in enumerate(urls)], timeout_s, channel.put)
            spawn(sender.keep_sweeping())
            channel.put(None)  # it is ready
        else:
            (sender.send if verb == "send" else sender.abandon)(*given)


if __name__ == "__main__":
    allow_many_open_files()
    run_to_end(_work())
