"""A model's `config.json` by its Hugging Face id: from the cache, or from the Hub as an engine would fetch it."""

import re
from contextlib import suppress
from pathlib import Path

from perwatt.records.errors import InputError

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
TIMEOUT_S = 10
WAY_OUT = "Give --model the path of its config.json, or a built-in model of the same shape. It works beside --from too."


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]{0,90}/\w[\w.-]{0,90}", name)) and not name.lower().endswith(".json")


def cached_config(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):
        if isinstance(path := try_to_load_from_cache(name, CONFIG), str):
            return Path(path)
    return None


def fetch_config(name: str) -> Path:
    """No weights are fetched. HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE apply as they do to the engine."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, CONFIG), timeout=TIMEOUT_S)  # A download would retry for half a minute.
        path = Path(hf_hub_download(name, CONFIG))
        with suppress(errors.EntryNotFoundError):  # ModelOpt's checkpoints may keep their precision in this file alone.
            hf_hub_download(name, MODELOPT_CONFIG)
    except errors.GatedRepoError:
        cause = "it is gated, and needs HF_TOKEN with access to it"
    except errors.RepositoryNotFoundError:
        cause = "the Hub has no such model, or it is private and needs HF_TOKEN"
    except (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError):
        cause = "the Hub can't be reached, or HF_HUB_OFFLINE is set"
    except errors.EntryNotFoundError:
        cause = "the model has none"
    except Exception as error:  # The library's HTTP client, and with it the errors, differ between its versions.
        cause = f"the Hub can't be reached ({(str(error).strip().splitlines() or ['no answer'])[0]:.120})"
    else:
        return path
    raise InputError(
        f'The model "{name}" is not built in, and its config.json could not be fetched: {cause}. {WAY_OUT}'
    )
