"""The engines that perwatt knows."""

from perwatt.engines.llama_cpp import LLAMA_CPP
from perwatt.engines.sglang import SGLANG
from perwatt.engines.spec import EngineSpec
from perwatt.engines.vllm import VLLM
from perwatt.records.study import EngineKind

ENGINES = {spec.kind: spec for spec in (VLLM, LLAMA_CPP, SGLANG)}
DEFAULT_ENGINE = VLLM  # assumed for a server that does not say which engine it is
SIMULATED_ENGINE = VLLM  # the one that the simulator models


def spec_of(kind: EngineKind | None) -> EngineSpec:
    return ENGINES[kind] if kind else DEFAULT_ENGINE


def spec_of_owner(owned_by: object) -> EngineSpec | None:
    """The engine that gives this `owned_by` in /v1/models."""
    return next((spec for spec in ENGINES.values() if spec.owned_by == owned_by), None)
