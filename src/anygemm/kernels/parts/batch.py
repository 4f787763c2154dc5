"""Which product of a batch, and which split of K, a workgroup of a dense product works on."""

from anygemm.lang import Builder, Value


class BatchPlace:
    """The grid's z axis counts [outer][inner][split]."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        splits, inner = b.param("splits"), b.param("inner")
        self.split, item = b.workgroup[2] % splits, b.workgroup[2] // splits
        self._outer, self._inner = item // inner, item % inner

    def start(self, operand: str) -> Value:
        """The element at which an operand's matrix starts."""
        param = self._b.param
        outer, inner = param(f"{operand}_outer_stride"), param(f"{operand}_inner_stride")
        return param(f"{operand}_offset") + self._outer * outer + self._inner * inner
