"""The Ray actor: it holds one of perwatt's objects on a node, and sees that the node is restored if it dies."""

import subprocess
import sys
from collections.abc import Callable
from typing import Any

from perwatt.records.errors import PerwattError
from perwatt.rigs.restore import restore_machine

# Ray kills an actor whose driver or node is gone, and the actor's children with it. So the watchdog is no child of
# ours and has a session of its own. It holds our pipe, and its end of file means that we are gone.
_WATCHDOG = 'exec 3<&0; (read -r _ <&3; sleep 1; exec "$0" -m perwatt restore) &'


class Host:
    def __init__(self) -> None:
        self._held: Any = None
        self._said: list[str] = []

    def call(
        self, name: str, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Any, Exception | None, list[str]]:
        """The result, the error for the user, and the lines said since the last call."""
        result, error = None, None
        try:
            member = getattr(self if name in ("ready", "guard", "hold", "close") else self._held, name)
            result = member(*args, **keywords) if callable(member) else member
        except PerwattError as raised:
            error = raised
        said, self._said[:] = self._said[:], []
        return result, error, said

    def ready(self) -> None:
        """Returns once Ray has placed the actor on a node."""

    def guard(self) -> None:
        """Call this first. It undoes what earlier runs left, and starts the watchdog that cleans up if we die."""
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, sys.executable],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._watchdog.wait()
        restored = restore_machine()
        self._said += [*restored.done, *restored.failed]

    def hold(self, make: Callable[..., Any], *args: Any) -> None:
        self._held = make(*args, say=self._said.append)

    def close(self) -> None:
        if self._held:
            self._held.close()
