"""How much a model needs, and what of it stays in the host's memory."""

from anygemm.core.errors import OutOfMemoryError, SizeError, warn_caller
from anygemm.core.ops.attention import CacheFormat
from anygemm.core.powers import power_below
from anygemm.llm.kv_cache import Layer, LayerShape, layer_bytes
from anygemm.llm.outline import Outline
from anygemm.llm.weights import Names
from anygemm.planner.cutting import binding_room
from anygemm.runtime.engine import Engine

_CHUNKS = {"discrete": 1024, "integrated": 256}  # tokens of a prompt in one pass; elsewhere 64
_LEAST_LOGIT_ROWS = 32
_MOST_SPARE = 768 << 20  # for scratch, a slab's second copy while it is repacked, and the driver


class Budget:
    """Judged by what is free before the model loads. It raises if one sequence cannot fit."""

    def __init__(self, outline: Outline, engine: Engine, cache_format: CacheFormat = "f16") -> None:
        self._outline, self._caps = outline, engine.caps
        self._free = engine.free_bytes()
        self.layers: list[Layer] = [
            it._replace(format=cache_format) if isinstance(it, LayerShape) else it
            for it in outline.layers
        ]
        widest = max(outline.token_bytes)
        most = min(_CHUNKS.get(self._caps.kind, 64), binding_room(self._caps) // widest)
        self.chunk = power_below(min(most, self._caps.max_grid))
        """The most tokens in a pass."""
        fitting = max(self.chunk * widest // (4 * outline.vocabulary), _LEAST_LOGIT_ROWS)
        self.logit_rows = min(self.chunk, power_below(fitting))
        """The most tokens that get logits in a pass: about as many as its widest buffer holds."""
        self.weight_bytes = sum(nbytes for _, nbytes in outline.weights.values())
        self.on_host: dict[Names, int] = {}
        """Weights that the device reads across the bus, and their bytes."""
        self._place()

    def require_room(self, sequences: int) -> None:
        """For so many sequences that each fill the context."""
        caps, caches, context = self._caps, self._caches(sequences), self._outline.context
        wanted = f"a context of {context:,}" + f" for {sequences} sequences" * (sequences > 1)
        if max(caches) > min(caps.max_binding_bytes, caps.max_buffer_bytes) // 256 * 256:
            raise SizeError(
                f"One layer's cache takes {_size(max(caches))} with {wanted}, and {caps.name} "
                f"binds at most {_size(caps.max_binding_bytes)}. Use a shorter `context` or fewer "
                "sequences."
            )
        if self._free is not None and (total := self._needed(sequences)) > self._free:
            held = sum(self.on_host.values())
            raise OutOfMemoryError(
                f"The model needs {_size(total)}, and {caps.name} has {_size(self._free)} free: "
                f"{_size(self.weight_bytes - held)} of weights"
                + f" beside {_size(held)} on the host"
                * bool(held)
                + f", {_size(sum(caches))} of cache for {wanted}, and {_size(self._working)} to "
                "work in. Use a shorter `context`, fewer sequences or a smaller format."
            )

    @property
    def _working(self) -> int:
        outline = self._outline
        passing = self.chunk * sum(outline.token_bytes) + 4 * self.logit_rows * outline.vocabulary
        return outline.constant_bytes + passing

    def _caches(self, sequences: int) -> list[int]:
        return layer_bytes(self.layers, [self._outline.context] * sequences, self.chunk)

    def _needed(self, sequences: int) -> int:
        on_device = self.weight_bytes - sum(self.on_host.values())
        return on_device + sum(self._caches(sequences)) + self._working

    def _place(self) -> None:
        """Tables always; then experts, of which a token reads few, before other matrices."""
        room, spilled = self._caps.host_bytes, dict.fromkeys(("stack", "matrix"), 0)
        free = self._free
        excess = 0 if free is None else self._needed(1) + min(_MOST_SPARE, free // 8) - free
        for wanted in ("table", *spilled):
            for names, (role, nbytes) in self._outline.weights.items():
                if role == wanted and nbytes <= room and (role == "table" or excess > 0):
                    self.on_host[names], room, excess = nbytes, room - nbytes, excess - nbytes
                    if role in spilled:
                        spilled[role] += nbytes
        self.require_room(1)
        if free is not None and any(spilled.values()):
            keys = self._outline.keys
            share = keys.count("expert_used_count", 1) / keys.count("expert_count", 1)
            warn_caller(
                f"The model does not fit the {_size(free)} that {self._caps.name} has free, so "
                f"{_size(sum(spilled.values()))} of its {_size(self.weight_bytes)} of weights stay "
                f"in the host's memory. Each token reads "
                f"{_size(spilled['stack'] * share + spilled['matrix'])} of them across the bus, "
                "which is far slower. A shorter `context` or a smaller format leaves less there.",
                RuntimeWarning,
            )


def _size(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
