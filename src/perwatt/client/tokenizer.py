"""A model's own tokenizer, for servers that count no tokens."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perwatt.host.files import expanded
from perwatt.records.errors import InputError


@functools.cache
def load_tokenizer(name: str) -> Callable[[str], int]:
    """The counter of a tokenizer.json, of a folder with one, or of a model on the Hugging Face Hub."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path = expanded(name)
    try:
        file = path / "tokenizer.json" if path.is_dir() else path
        tokenizer: Any = Tokenizer.from_file(str(file) if path.exists() else hf_hub_download(name, "tokenizer.json"))
        if hasattr(tokenizer, "compile"):  # 1.0 and later. Engines still need an earlier one, for transformers.
            encode = functools.partial(tokenizer.compile().encode, padding=None, truncation=None)
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
            encode = tokenizer.encode
    except Exception as error:  # both libraries raise plain exceptions
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f'Can\'t load the tokenizer "{name}": {cause}. Give the path of a tokenizer.json.') from None
    return lambda text: len(encode(text, add_special_tokens=False))


def tokenizer_at_hand(model: str) -> Callable[[str], int] | None:
    """A served model's name may be private, so it is only looked for on this machine."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = model if Path(model).is_dir() else try_to_load_from_cache(model, "tokenizer.json")
        return load_tokenizer(found) if isinstance(found, str) else None
    except (InputError, OSError, ValueError):
        return None
