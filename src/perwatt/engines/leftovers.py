"""Ending the engines of a perwatt that was killed."""

import os
from collections.abc import Iterator

from perwatt.engines.container import Created, remove
from perwatt.engines.process import Family, end_family, members
from perwatt.host import undo


def end_leftovers() -> Iterator[tuple[bool, str]]:
    """For each leftover, whether it is gone now and a sentence about it."""
    me = os.geteuid()
    for processes in undo.orphans("process", Family):
        # Anyone can write a record, so it may end only processes of the user who wrote it.
        uid = processes.uid or None
        count = end_family(processes.change, uid=uid) if processes.this_boot and me in (0, processes.uid) else 0
        if processes.this_boot and (left := members(processes.change, uid=uid)):
            yield False, f"A killed run's engine is still there (pid {left[0].pid}). Run `sudo perwatt restore`."
            continue
        processes.forget()
        if count:
            yield True, f"Ended {count} leftover {'processes' if count > 1 else 'process'} of a killed run."
    for container in undo.orphans("container", Created):
        name = container.change.name
        if container.uid != me:  # The record names a program to run, so only our own user's is trusted.
            yield False, f"The container {name} is left from a run of user {container.uid}, who can `perwatt restore`."
        elif remove(container.change):
            container.forget()
            yield True, f"Removed the leftover container {name}."
        else:
            yield False, f"Can't remove the leftover container {name}. Is Docker running?"
