"""The engines that perwatt knows."""

from perwatt.engines.llama_cpp import LLAMA_CPP
from perwatt.engines.sglang import SGLANG
from perwatt.engines.vllm import VLLM

ENGINES = {spec.kind: spec for spec in (VLLM, LLAMA_CPP, SGLANG)}
