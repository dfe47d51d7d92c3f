"""Batch files that were written for a hosted API name its models and its paths.

A row goes out as it is written until a server refuses it: only the server knows which aliases and adapters it takes.
"""

import re
from collections.abc import Callable, Collection

import msgspec

from perwatt.feed.rows import Row, decode_fields
from perwatt.feed.sender import Answer
from perwatt.records.errors import InputError

_ENDPOINT = re.compile(r"/(chat/completions|completions|embeddings|responses)/?$")


class Adapter:
    def __init__(self, model: str | None, say: Callable[[str], None]) -> None:
        self._model, self._say = model, say  # the model of --model
        self._paths: dict[str, str] = {}
        self._unknown_models: set[str] = set()

    def adapt(self, row: Row) -> bool:
        """Apply what refusals have taught so far. Returns whether the row changed."""
        path, renamed = self._paths.get(row.path), row.model in self._unknown_models
        if renamed:
            row.model, row.body = None, msgspec.json.encode(decode_fields(row.body) | {"model": self._model})
        row.path = path or row.path
        return renamed or path is not None

    def learn(self, row: Row, refusal: Answer, served: Collection[str], named: Collection[str | None]) -> None:
        """`served` are the models that the servers list, and `named` those of the rows, with None for no name."""
        model, endpoint = row.model, _ENDPOINT.search(row.path)
        if model and model not in served and refusal.status in (400, 404) and model in (refusal.error or ""):
            if self._model not in (None, model) and model not in self._unknown_models:
                self._unknown_models.add(model)
                self._say(f'The server has no model "{model[:80]}", so rows that name it go to "{self._model}".')
            elif not self._model and served and all(name and name not in served for name in named):
                raise InputError(
                    f'The rows name the model "{model[:80]}", which the server does not have. To run them on its own, '
                    f"add --model {next(iter(served))}."
                )
        elif refusal.status == 404 and endpoint and not row.path.startswith("/v1/") and row.path not in self._paths:
            self._paths[row.path] = f"/v1/{endpoint[1]}"
            self._say(f"The server has no {row.path[:80]}, so rows for it go to {self._paths[row.path]}.")
