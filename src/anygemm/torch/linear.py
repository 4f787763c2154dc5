"""`Linear`: a PyTorch layer over a frozen weight on a device."""

import traceback
from math import prod
from typing import Any, Self, get_args

import torch

from anygemm.core.errors import ArgumentError, warn_caller
from anygemm.core.op import Precision
from anygemm.gguf_file import GgufFile
from anygemm.ops.arrays import float_array
from anygemm.ops.operands import require_names, require_one_of
from anygemm.ops.quantize import quantize
from anygemm.ops.weights import weight
from anygemm.runtime.device import Device
from anygemm.runtime.weight import Weight
from anygemm.torch.frozen import FrozenWeight
from anygemm.torch.product import Product


class Linear(torch.nn.Module):
    """x @ w.T + bias. Each call copies x to the device and the result back.

    Gradients reach x, and the bias if it requires them. The weight is frozen.
    """

    def __init__(self, w: Weight, bias: Any = None, *, precision: str | None = None) -> None:
        super().__init__()
        if not isinstance(w, Weight):
            raise ArgumentError(
                f"w must be a Weight, not {type(w).__name__}. Make one with `anygemm.weight`, or "
                "use `Linear.from_linear(layer, format)` or `Linear.from_gguf(file, name)`."
            )
        if len(w.shape) != 2:
            raise ArgumentError(f"w is a stack of shape {w.shape}. Upload one matrix by itself.")
        require_names([precision])
        require_one_of("precision", precision, get_args(Precision))
        self.out_features, self.in_features = w.shape
        self.weight, self.precision = FrozenWeight(w), precision
        self.register_parameter("bias", _as_parameter(bias, self.out_features))

    @classmethod
    def from_linear(
        cls,
        layer: Any,
        format: str,
        *,
        device: Device | str | None = None,
        precision: str | None = None,
    ) -> Self:
        """Quantise a `torch.nn.Linear`, which is left as it is. The two share their bias."""
        if getattr(type(layer), "forward", None) is not torch.nn.Linear.forward:
            raise ArgumentError(
                f"The layer is a {type(layer).__name__}, which does not compute as "
                "`torch.nn.Linear` does. Pass a plain linear layer."
            )
        # PyTorch has no public way to list hooks.
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):  # noqa: SLF001
            raise ArgumentError(
                "The layer has hooks, which the new one would not run. Remove them, and register "
                "them on the new layer."
            )
        values = layer.weight.detach()
        raw = quantize(values.float() if values.dtype == torch.bfloat16 else values, format)
        made = cls(weight(raw, format, values.shape, device), layer.bias, precision=precision)
        made.train(layer.training)
        return made

    @classmethod
    def from_gguf(
        cls,
        file: GgufFile,
        name: str,
        *,
        device: Device | str | None = None,
        precision: str | None = None,
    ) -> Self:
        """The tensor `name`, such as "blk.0.attn_q.weight", and its ".bias" if the file has one."""
        import gguf  # slow to import

        if not isinstance(file, GgufFile):
            raise ArgumentError(f"file must come from `anygemm.open_gguf`, and it is {file!r:.60}.")
        w, bias = file.weight(name, device), None
        if (bias_name := name.removesuffix(".weight") + ".bias") in file.tensors:
            kind = gguf.GGMLQuantizationType[file.tensors[bias_name].format]
            bias = gguf.dequantize(file.raw(bias_name), kind)
        return cls(w, bias, precision=precision)

    @property
    def matrix(self) -> Weight:
        """The weight on the device."""
        return self.weight.matrix

    def forward(self, x: Any) -> Any:
        if torch.compiler.is_compiling():  # it would try to trace the library
            return torch.compiler.disable(self._multiply)(x)
        return self._multiply(x)

    def _multiply(self, x: Any) -> Any:
        self._check(x)
        # Halves are widened, so that the result is rounded once, after it has its bias.
        tokens = x.reshape(prod(x.shape[:-1]), self.in_features)
        tokens = tokens.float() if x.element_size() < 4 else tokens
        y = Product.apply(tokens, self.matrix, self.precision, False)
        if self.bias is not None:
            y = y + self.bias
        return y.to(x.dtype).reshape(*x.shape[:-1], self.out_features)

    def _check(self, x: Any) -> None:
        if not isinstance(x, torch.Tensor):
            raise ArgumentError(
                f"x must be a torch tensor, not {type(x).__name__}. For other arrays, use "
                "`anygemm.linear(x, layer.matrix)`."
            )
        if not x.is_cpu or x.is_nested or x.layout != torch.strided or not x.is_floating_point():
            raise ArgumentError(
                f"x must be a plain, dense tensor of floats on the CPU, and it is {x.dtype} on "
                f"{x.device}. Keep the model on the CPU; anygemm reaches the GPU by itself."
            )
        if x.shape[-1:] != (self.in_features,):
            raise ArgumentError(
                f"x has shape {tuple(x.shape)}, and its last axis must be {self.in_features}."
            )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.matrix.format}, "
            f"device={self.matrix.device.id}"
        )

    def _key(self, prefix: str) -> str:
        """It names the format, since the bytes of one may be as many as another's."""
        return f"{prefix}weight_{self.matrix.format}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # It has no hook, and only `from_pretrained` passes over the keys that it does not know.
        if any(
            frame.f_code.co_name == "save_pretrained" for frame, _ in traceback.walk_stack(None)
        ):
            warn_caller(
                "`from_pretrained` cannot read anygemm's layers, and would give them random "
                "weights. Save the model before `swap_linears`; or save its `state_dict()`, and "
                "load that into a model swapped in the same way.",
                UserWarning,
            )
        destination[self._key(prefix)] = torch.from_numpy(self.matrix.raw())
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        key, old = self._key(prefix), self.matrix
        if key in state:
            new = weight(state[key], old.format, old.shape, old.device, old.layout)
            self.weight = FrozenWeight(new)
        elif strict:
            missing.append(key)
        others = {name: value for name, value in state.items() if name != key}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, *rest)


def _as_parameter(bias: Any, n: int) -> Any:
    """A Parameter is kept, so that optimisers still hold it. Anything else is copied."""
    if bias is None:
        return None
    if not isinstance(bias, torch.Tensor):
        bias = torch.from_numpy(float_array(bias, "bias").copy())
    if tuple(bias.shape) != (n,) or not bias.is_cpu or not bias.is_floating_point():
        raise ArgumentError(
            f"bias must be floats of shape ({n},) on the CPU, one for each row of the weight, and "
            f"it is {bias.dtype} {tuple(bias.shape)} on {bias.device}."
        )
    if isinstance(bias, torch.nn.Parameter):
        return bias
    return torch.nn.Parameter(bias.detach().clone(), requires_grad=bias.requires_grad)
