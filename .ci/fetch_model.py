"""Put the tests' model into the Hugging Face cache, from which the engines then load it offline."""

from pathlib import Path

from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The files are fetched by name, since a mirror of the Hub may not list a repository.
FILES = ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"]


def fetch() -> Path:
    (folder,) = {Path(hf_hub_download(MODEL, name)).parent for name in FILES}
    return folder


if __name__ == "__main__":
    fetch()
