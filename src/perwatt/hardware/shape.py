"""A model's shape, and the sizes that follow from it."""

from msgspec import Struct
from msgspec.structs import replace

ACTIVATION_BYTES = 2
# Four-bit formats also store a scale for every 16 to 128 weights.
BYTES_PER_WEIGHT = {"fp8": 1.0, "int8": 1.0, "nvfp4": 0.5625, "mxfp4": 0.53125, "int4": 0.53125}


class ModelShape(Struct, frozen=True, kw_only=True):
    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocab: int
    context: int  # the longest sequence
    tied: bool = False  # the output head is the embedding table
    gated: bool = True  # a feed-forward block has three matrices, not two
    experts: int = 0
    experts_per_token: int = 0
    expert_intermediate: int = 0
    expert_hidden: int = 0  # where the routed experts work on a narrowed copy of the hidden state
    shared_intermediate: int = 0  # of the experts that every token goes through
    dense_layers: int = 0  # of an MoE model: its layers without experts
    window: int = 0
    window_layers: int = 0  # layers that attend to the last `window` tokens only
    full_kv_heads: int = 0  # with `full_head_dim`: of the layers that don't slide, where they differ from those that do
    full_head_dim: int = 0
    recurrent_layers: int = 0  # Mamba, linear attention or none: they keep no KV cache
    state: int = 0  # values that such a layer keeps for each sequence
    latent: int = 0  # values cached per token and layer by latent attention (MLA)
    attention_parameters: int = 0  # of a mean layer, where they are not the four plain projections
    mtp_layers: int = 0
    precision: str = "bf16"  # or a key of BYTES_PER_WEIGHT
    trunk_precision: str | None = None  # where only the routed experts have `precision`
    plain_parameters: int = 0  # of the trunk, that a quantized checkpoint leaves in 16 bits

    @property
    def expert_layers(self) -> int:
        return self.layers - self.dense_layers if self.experts else 0

    @property
    def expert_parameters(self) -> int:
        """Of all routed experts."""
        return self.expert_layers * self.experts * self._feed_forward(self.expert_intermediate, self.expert_hidden)

    @property
    def trunk_parameters(self) -> int:
        """What every token goes through, without the embedding table and the output head."""
        dense = (self.layers - self.expert_layers) * self._feed_forward(self.intermediate)
        routing = self.hidden * (self.experts + 2 * self.expert_hidden)
        shared = self.expert_layers * (self._feed_forward(self.shared_intermediate) + routing)
        return self.layers * self._attention + dense + shared

    @property
    def head_parameters(self) -> int:
        return self.vocab * self.hidden

    @property
    def parameters(self) -> int:
        return self.trunk_parameters + self.expert_parameters + self.head_parameters * (1 if self.tied else 2)

    @property
    def active_parameters(self) -> float:
        """What one token is multiplied by, the output head included."""
        return self.trunk_parameters + self.expert_parameters * self.experts_touched(1) + self.head_parameters

    @property
    def trunk_bytes(self) -> float:
        each = BYTES_PER_WEIGHT.get(self.trunk_precision or self.precision, 2)
        return self.trunk_parameters * each + self.plain_parameters * (2 - each)

    @property
    def expert_bytes(self) -> float:
        return self.expert_parameters * BYTES_PER_WEIGHT.get(self.precision, 2)

    @property
    def weight_bytes(self) -> float:
        """Quantized checkpoints keep the embedding table and the head in 16 bits."""
        return self.trunk_bytes + self.expert_bytes + 2 * self.head_parameters * (1 if self.tied else 2)

    @property
    def widest(self) -> int:
        """The feed-forward values of one token in one layer."""
        return self.experts_per_token * self.expert_intermediate + self.shared_intermediate or self.intermediate

    @property
    def kv_layers(self) -> int:
        return self.layers - self.recurrent_layers

    def experts_touched(self, tokens: float) -> float:
        """The share of experts that so many tokens reach, if each picks its own at random."""
        return float(1 - (1 - self.experts_per_token / self.experts) ** tokens) if self.experts else 0.0

    def step_bytes(self, tokens: float = 1) -> float:
        """The weights that one step over so many tokens reads from memory."""
        return self.trunk_bytes + self.expert_bytes * self.experts_touched(tokens) + 2 * self.head_parameters

    def kv_layer_bytes(self, tensor_parallel: int = 1, value_bytes: float = 2) -> float:
        """One token in one layer, on one GPU. A latent, or a head that can't be split further, is copied."""
        return value_bytes * (self.latent or 2 * self.head_dim * max(1, self.kv_heads / tensor_parallel))

    def kv_bytes(self, tokens: float = 1, tensor_parallel: int = 1, value_bytes: float = 2) -> float:
        """The KV cache of one sequence, on one GPU."""
        full = (self.kv_layers - self.window_layers) * self.full_layer_share(tensor_parallel)
        held = full * tokens + self.window_layers * min(tokens, self.window)
        return held * self.kv_layer_bytes(tensor_parallel, value_bytes)

    def full_layer_share(self, tensor_parallel: int = 1) -> float:
        """What a layer that does not slide keeps of a token, as a share of `kv_layer_bytes`."""
        heads = max(tensor_parallel, self.full_kv_heads or self.kv_heads) / max(tensor_parallel, self.kv_heads)
        return heads * (self.full_head_dim or self.head_dim) / self.head_dim

    def state_layer_bytes(self, tensor_parallel: int = 1) -> float:
        """One sequence in one recurrent layer, on one GPU. It is kept in 32 bits."""
        return 4 * self.state / tensor_parallel

    def with_plain_layers(self, attention: float, feed_forward: float) -> "ModelShape":
        """So many layers' attention, and so many dense layers' feed-forward blocks, are left unquantized."""
        dense = min(feed_forward, self.layers - self.expert_layers) * self._feed_forward(self.intermediate)
        return replace(self, plain_parameters=round(min(attention, self.layers) * self._attention + dense))

    def splits_over(self, gpus: int) -> bool:
        """vLLM's rule for tensor parallelism."""
        return self.heads % gpus == 0 and (self.kv_heads % gpus == 0 or gpus % self.kv_heads == 0)

    @property
    def _attention(self) -> int:
        if self.attention_parameters:
            return self.attention_parameters
        sliding = self.head_dim * (self.heads + self.kv_heads)
        full = (self.full_head_dim or self.head_dim) * (self.heads + (self.full_kv_heads or self.kv_heads))
        return (
            2 * self.hidden * (sliding * self.window_layers + full * (self.layers - self.window_layers)) // self.layers
        )

    def _feed_forward(self, width: int, hidden: int = 0) -> int:
        return (3 if self.gated else 2) * (hidden or self.hidden) * width
