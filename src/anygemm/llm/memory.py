"""How much a model needs on a device, and whether that will fit."""

from dataclasses import dataclass

from anygemm.core.caps import Caps
from anygemm.core.errors import OutOfMemoryError, SizeError
from anygemm.llm.architecture import Architecture
from anygemm.planner.cutting import binding_room
from anygemm.planner.devices import submission_work

_CHUNKS = {"discrete": 1024, "integrated": 256}  # tokens of a prompt in one pass; elsewhere 64
_MOST_LOGIT_ROWS = 32


@dataclass(frozen=True)
class Budget:
    model: Architecture
    context: int
    weight_bytes: int
    caps: Caps

    @property
    def _widths(self) -> dict[str, int]:
        """The words that each buffer holds for a token."""
        model, heads = self.model, self.model.heads
        return {
            "ids": 1,
            "places": 2,
            "residual": model.width,
            "branch": model.width,
            "x": max(model.width, model.hidden, heads.queries * heads.size),
            "qkv": heads.count * heads.size,
            "gate_up": 2 * model.hidden,
        }

    @property
    def chunk(self) -> int:
        """The most tokens in a pass: a power of two."""
        fitting = binding_room(self.caps) // (4 * max(self._widths.values()))
        most = min(_CHUNKS.get(self.caps.kind, 64), fitting, self.caps.max_grid)
        return 1 << max(most, 1).bit_length() - 1

    def chunk_at(self, depth: int) -> int:
        """Fewer in a long prompt, since a pass's attention is one dispatch under the watchdog."""
        fitting = submission_work(self.caps) // self.model.heads.work(1, depth)
        return min(self.chunk, 1 << max(fitting, 1).bit_length() - 1)

    @property
    def logit_rows(self) -> int:
        return min(_MOST_LOGIT_ROWS, self.chunk)

    @property
    def buffers(self) -> dict[str, int]:
        sizes = {name: 4 * self.chunk * width for name, width in self._widths.items()}
        return {**sizes, "logits": 4 * self.logit_rows * self.model.vocabulary}

    def require_room(self, sequences: int) -> None:
        caps, model = self.caps, self.model
        cache = model.heads.cache_bytes(sequences, self.context)
        heads = model.heads
        vectors = model.layers * (2 * model.width + (heads.count + 2) * heads.size) + model.width
        constants = 4 * (self.context * heads.size + vectors)
        wanted = f"a context of {self.context:,}" + f" for {sequences} sequences" * (sequences > 1)
        if max(cache, constants) > min(caps.max_binding_bytes, caps.max_buffer_bytes) // 256 * 256:
            raise SizeError(
                f"One layer's cache takes {_size(cache)} with {wanted}, and {caps.name} binds at "
                f"most {_size(caps.max_binding_bytes)}. Use a shorter `context` or fewer sequences."
            )
        others = sum(self.buffers.values()) + constants
        total = self.weight_bytes + model.layers * cache + others
        if caps.memory_bytes and total > caps.memory_bytes:
            raise OutOfMemoryError(
                f"The model needs {_size(total)}, and {caps.name} has {_size(caps.memory_bytes)}: "
                f"{_size(self.weight_bytes)} of weights, {_size(model.layers * cache)} of cache "
                f"for {wanted}, and {_size(others)} to work in. Use a shorter `context`, fewer "
                "sequences or a smaller format."
            )


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
