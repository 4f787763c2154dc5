"""Which product of a batch, and which split of K, a workgroup works on."""

from anygemm.lang import Builder, Index, Value


class BatchPlace:
    """The grid's z axis counts [outer][inner][split], or splits alone if the `item` is given."""

    def __init__(self, b: Builder, batched: bool, item: Value | None = None) -> None:
        self._b, self._batched, self.split = b, batched, b.workgroup[2]
        self.item: Index = 0
        if batched:  # else these divisions would only hold up the first load
            if item is None:
                item, self.split = divmod(b.workgroup[2], b.param("splits"))
            self.item = item
            self._outer, self._inner = divmod(item, b.param("inner"))

    def start(self, operand: str) -> Value:
        """The element at which an operand's matrix starts."""
        param = self._b.param
        if not self._batched:
            return param(f"{operand}_offset")
        outer, inner = param(f"{operand}_outer_stride"), param(f"{operand}_inner_stride")
        return param(f"{operand}_offset") + self._outer * outer + self._inner * inner
