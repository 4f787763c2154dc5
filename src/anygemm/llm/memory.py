"""How much a model needs on a device, and whether that will fit."""

from dataclasses import dataclass

from anygemm.core.caps import Caps
from anygemm.core.errors import OutOfMemoryError, SizeError
from anygemm.core.ops.attention import PAGE
from anygemm.llm.architecture import Architecture
from anygemm.llm.kv_cache import LayerShape
from anygemm.planner.cutting import binding_room

_CHUNKS = {"discrete": 1024, "integrated": 256}  # tokens of a prompt in one pass; elsewhere 64
_LEAST_LOGIT_ROWS = 32


@dataclass(frozen=True)
class Budget:
    model: Architecture
    context: int
    weight_bytes: int
    caps: Caps

    @property
    def layers(self) -> list[LayerShape]:
        return [LayerShape(self.model.kv_heads, self.model.head_size)] * self.model.layers

    @property
    def _widths(self) -> list[int]:
        """The numbers that a token has at once: the residual twice, Q, K and V, and gate and up."""
        model = self.model
        qkv = (model.heads + 2 * model.kv_heads) * model.head_size
        return [model.width, model.width, qkv, 2 * model.hidden]

    @property
    def chunk(self) -> int:
        """The most tokens in a pass: a power of two."""
        fitting = binding_room(self.caps) // (4 * max(self._widths))
        most = min(_CHUNKS.get(self.caps.kind, 64), fitting, self.caps.max_grid)
        return 1 << max(most, 1).bit_length() - 1

    @property
    def logit_rows(self) -> int:
        """The most tokens that get logits in a pass: about as many as its widest buffer holds."""
        fitting = max(self.chunk * max(self._widths) // self.model.vocabulary, _LEAST_LOGIT_ROWS)
        return min(self.chunk, 1 << fitting.bit_length() - 1)

    def require_room(self, sequences: int) -> None:
        """For so many sequences that each fill the context."""
        caps, pages = self.caps, sequences * -(-self.context // PAGE)
        caches = [pages * layer.page_bytes for layer in self.layers]
        rope = 4 * self.context * self.model.head_size
        wanted = f"a context of {self.context:,}" + f" for {sequences} sequences" * (sequences > 1)
        if max(*caches, rope) > min(caps.max_binding_bytes, caps.max_buffer_bytes) // 256 * 256:
            raise SizeError(
                f"One layer's cache takes {_size(max(caches))} with {wanted}, and {caps.name} "
                f"binds at most {_size(caps.max_binding_bytes)}. Use a shorter `context` or fewer "
                "sequences."
            )
        others = rope + 4 * (
            self.chunk * sum(self._widths) + self.logit_rows * self.model.vocabulary
        )
        total = self.weight_bytes + sum(caches) + others
        if caps.memory_bytes and total > caps.memory_bytes:
            raise OutOfMemoryError(
                f"The model needs {_size(total)}, and {caps.name} has {_size(caps.memory_bytes)}: "
                f"{_size(self.weight_bytes)} of weights, {_size(sum(caches))} of cache "
                f"for {wanted}, and {_size(others)} to work in. Use a shorter `context`, fewer "
                "sequences or a smaller format."
            )


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
