"""Attaching to an engine's code from a plugin, without importing any of it early."""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from perwatt.pace.loop import log


class ImportWatcher:
    """A finder for `sys.meta_path` that finds nothing itself. It calls back after each wanted module has run."""

    def __init__(self, wanted: Callable[[str], object], callback: Callable[[Any], object]) -> None:
        self._wanted, self._callback = wanted, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if self._wanted(name) else None
        if spec and (loader := spec.loader):
            run = loader.exec_module

            def exec_module(module: Any) -> None:
                run(module)
                self.notify(module)

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def notify(self, module: Any) -> None:
        try:
            self._callback(module)
        except Exception:
            log.warning("perwatt pace: can't attach to %s", module.__name__, exc_info=True)


def when_imported(wanted: Callable[[str], object], callback: Callable[[Any], object]) -> None:
    """A plugin loads in every process of a server, and most of them never import the modules that it changes."""
    watcher = ImportWatcher(wanted, callback)
    sys.meta_path.insert(0, watcher)
    for name, module in list(sys.modules.items()):
        if wanted(name):
            watcher.notify(module)


def wrap_methods(module: Any, method: str, wrapper: Callable[..., Any]) -> int:
    """Call `wrapper(own, self, ...)` in place of that method of each of the module's classes. Returns their number."""

    def wrapped(own: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(own)(lambda *args, **kwargs: wrapper(own, *args, **kwargs))

    classes = {each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__}
    owners = [each for each in classes if method in vars(each)]
    for owner in owners:
        setattr(owner, method, wrapped(getattr(owner, method)))
    return len(owners)


def require_attributes(cls: type, *names: str) -> None:
    """Part of the self-check, for objects that don't exist yet: the class has each name, or its constructor sets it."""
    constructor = getattr(getattr(cls.__init__, "__code__", None), "co_names", ())  # type: ignore[misc]
    if missing := [name for name in names if not hasattr(cls, name) and name not in constructor]:
        raise AttributeError(f"{cls.__name__} has no {', '.join(missing)}")
