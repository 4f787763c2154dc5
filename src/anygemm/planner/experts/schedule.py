"""From a routed product's kernel to dispatches that keep within the device's limits."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from anygemm.core.caps import Caps
from anygemm.core.errors import SizeError
from anygemm.core.op import F32, TensorSpec
from anygemm.core.ops.experts import MOST_CHOOSING, RoutedMatmul
from anygemm.core.ops.matmul import Glu, RmsNorm
from anygemm.core.plan import Dispatch, Extent
from anygemm.core.views import View
from anygemm.formats import FORMATS
from anygemm.kernels.experts.add_slots import AddSlots
from anygemm.kernels.experts.group import MOST_PAIRS, Group, Groups
from anygemm.kernels.experts.route import RouteKernel
from anygemm.kernels.experts.routed import (
    RoutedAddSplits,
    RoutedPrePass,
    RoutedProduct,
    SummedProduct,
)
from anygemm.kernels.matmul.add_splits import AddSplits
from anygemm.kernels.matmul.base import Kernel, Operands, Product
from anygemm.kernels.matmul.parts.output import Output
from anygemm.kernels.matmul.parts.prepared import PreparedOrder
from anygemm.kernels.matmul.parts.weights import k_tile_count, slab_params
from anygemm.layouts import find_packing
from anygemm.planner.cutting import MOST_SCRATCH_BYTES, boxes, fitting_box, halved, window
from anygemm.planner.devices import builds_fragments, submission_work
from anygemm.planner.experts.route import plan_route, route_kernel, route_operands
from anygemm.planner.family import Choice, Schedule
from anygemm.planner.matmul.pre_pass import moved
from anygemm.planner.matmul.quantized_rules import prepare_shader
from anygemm.planner.matmul.quantized_schedule import input_of, lies_in_fours

_BINDINGS = 4  # w, x, y, and the ids or their groups
_MOST_KEYS = 16  # logits that a lane holds while it chooses


def bindings(op: RoutedMatmul) -> int:
    """Of a product that does all of the op itself."""
    return _BINDINGS + sum(map(bool, (op.prologue, op.bias, op.residual, op.routing.summed)))


def _output(op: RoutedMatmul, caps: Caps) -> Output:
    in_fours = lies_in_fours(op.y) and not any(it % 4 for it in (*op.w.slabs, op.batch[0].y))
    residual = op.residual
    wide = bool(in_fours and residual and residual.dtype == "f32" and lies_in_fours(residual))
    return replace(Output.of(op, caps, in_fours), batched=False, residual_in_fours=wide)


def _by_token(op: RoutedMatmul) -> dict[str, TensorSpec]:
    """The operands that have tokens, as [token, …]. With a `Glu`, x is the gate."""
    own = {name: op.spec(name) for name in ("x", "y", "residual") if getattr(op, name)}
    own |= op.of_pairs
    for name, (view, dtype) in own.items():
        if name not in ("y", "residual") or not op.routing.summed:
            own[name] = TensorSpec(view.permuted(1, 0, *range(2, len(view.shape))), dtype)
    return own


def _bound(
    specs: Mapping[str, TensorSpec], tokens: range, rows: range, caps: Caps
) -> tuple[dict[str, Extent], dict[str, int]]:
    """The buffers and parameters for some tokens of operands, and some rows of their results."""
    buffers, params = {}, {"y_split_stride": 0}
    for name, (view, dtype) in specs.items():
        axes: tuple[str, ...] = "token", "slot", "column"
        view = view.part([tokens])
        if name in ("y", "residual"):
            view = view.indexed((..., slice(rows.start, rows.stop)))
            axes = axes if len(view.shape) > 2 else ("row", "column")
        buffers[name], own = window(name, TensorSpec(view, dtype), caps, axes)
        params |= own
    return buffers, params


def _aligned(nbytes: int) -> int:
    return -(-nbytes // 256) * 256


class RoutedSchedule:
    """Tokens go in chunks. Each is grouped and prepared once, then meets every slab of every bank.

    An op that is summed here must suit `SummedProduct`.
    """

    def __init__(self, op: RoutedMatmul, caps: Caps, choice: Choice) -> None:
        assert isinstance(choice.kernel, Kernel)
        self._op, self._caps, self._kernel = op, caps, choice.kernel
        format = FORMATS[op.w.format]
        self._packing = find_packing(format, op.w.layout)
        self._order, self._grouped = choice.kernel.prepared(format), choice.kernel.block_m > 1
        self._k_tiles = k_tile_count(format, op.w.k, choice.kernel.lanes)
        self._split_k_tiles = max(1, -(-self._k_tiles // choice.splits))
        self.splits = max(1, -(-self._k_tiles // self._split_k_tiles))
        # A device that has no binding for the bias adds it in the pass that adds the splits.
        self._adds = self.splits > 1 or bool(op.bias and caps.max_bindings <= _BINDINGS)
        spec = input_of(op)
        self._input = replace(spec, aligned=spec.aligned and not op.batch[0].x % 4)
        # The matrix kernels gather x. Slots may then share it, and it need not wait for `group`.
        self._seated = self._grouped and not isinstance(self._order, PreparedOrder)
        self._sharing = op.slots if self._grouped and not (self._seated or op.batch[0].x) else 1
        self._specs = _by_token(op)

        self._chunk = self._chunk_tokens()
        sizes = self._scratch_sizes(self._chunk)
        *starts, self.scratch_bytes = accumulate(sizes.values(), initial=0)
        self._scratch = {
            name: Extent("scratch", start, size)
            for (name, size), start in zip(sizes.items(), starts, strict=True)
        }

    def _routing_lanes(self) -> int | None:
        """The kernel's subgroup size, if one such subgroup can choose a token's experts."""
        op, lanes = self._op, self._kernel.pinned_lanes
        return lanes if lanes and op.slots <= lanes and op.matrices <= _MOST_KEYS * lanes else None

    def _inner_route(self) -> RouteKernel | None:
        """The op's, if `group` or a product pair by pair has the subgroups to do it."""
        op, caps, route, lanes = self._op, self._caps, self._op.route, self._routing_lanes()
        if not route or not lanes or op.m > MOST_CHOOSING or caps.max_subgroups * lanes < 128:
            return None
        return route_kernel(route, caps) if bindings(op) + 3 <= caps.max_bindings else None

    def _groups(self, tokens: int) -> Groups:
        return Groups(tokens * self._op.slots, self._op.matrices, self._kernel.block_m)

    def _prepared(self, groups: Groups) -> int:
        """The tokens that a pre-pass lays out."""
        return groups.blocks * groups.block if self._seated else groups.pairs // self._sharing

    def _scratch_sizes(self, tokens: int) -> dict[str, int]:
        groups, order = self._groups(tokens), self._order
        sizes = {
            "groups": self._grouped * groups.nbytes,
            "prepared": order.nbytes(self._prepared(groups), self._k_tiles) if order else 0,
            "partial": self._adds * 4 * self.splits * groups.pairs * max(self._op.w.slabs),
        }
        return {name: _aligned(size) for name, size in sizes.items()}

    def _chunk_tokens(self) -> int:
        op, caps = self._op, self._caps
        most = min(caps.max_grid, MOST_PAIRS)
        if op.slots > most or (self._grouped and op.matrices >= caps.max_grid):
            raise SizeError(
                f"{op.slots:,} slots among {op.matrices:,} experts pass the grid of {caps.name}. "
                f"Give each token at most {most:,} ids."
            )
        by_work = submission_work(caps) // max(op.slots * max(op.w.slabs) * op.w.k, 1)
        wanted = min(op.m, most // op.slots, max(by_work, self._kernel.block_m))
        (tokens,) = fitting_box((wanted,), self._specs, caps, "One token of {name}")
        if op.bias:
            fitting_box((), {"bias": op.spec("bias")}, caps, "The {name}", "Add it afterwards.")
        room = min(caps.max_binding_bytes, MOST_SCRATCH_BYTES)
        while max(self._scratch_sizes(tokens).values()) > room:
            if tokens == 1:
                raise SizeError(f"its scratch memory would pass {room:,} bytes")
            tokens = halved(tokens)
        return tokens

    def dispatches(self) -> Iterator[Dispatch]:
        op, caps, route = self._op, self._caps, self._inner_route()
        if op.route and not route:
            yield from plan_route(
                op.route, caps, self._routing_lanes() if builds_fragments(caps) else None
            )
        for (tokens,) in boxes((op.m,), (self._chunk,)):
            groups = self._groups(len(tokens))
            buffers, params = self._inputs(tokens)
            m = self._prepared(groups)
            params |= {**groups.params, "pairs": groups.pairs, "experts": op.matrices, "m": m}
            params |= {"k": op.w.k, "k_tiles": self._k_tiles, "split_k_tiles": self._split_k_tiles}
            if self._grouped:
                lanes = self._kernel.pinned_lanes if route else None
                most = min(caps.max_invocations, caps.max_subgroups * lanes if lanes else 256)
                group = Group(op.slots, groups.block, 256 if most >= 256 else 128, route, lanes)
                yield Dispatch(group, buffers, params, (op.matrices + 1, 1, 1))
            if self._order:
                params = {**params, "x_scales": self._order.scales_at(m, self._k_tiles)}
                shader = prepare_shader(self._input, self._order, self._k_tiles, caps)
                grid = shader.grid(groups.pairs // self._sharing, self._k_tiles)
                yield Dispatch(
                    RoutedPrePass(shader, op.slots // self._sharing, self._seated),
                    buffers,
                    params,
                    grid,
                )
            for slab, bottom in enumerate(accumulate(op.w.slabs)):
                rows = range(bottom - op.w.slabs[slab], bottom)
                yield from self._products(slab, tokens, rows, buffers, params)

    def _inputs(self, tokens: range) -> tuple[dict[str, Extent], dict[str, int]]:
        op, prologue = self._op, self._op.prologue
        buffers, params = _bound(self._specs, tokens, range(op.w.n), self._caps)
        if isinstance(prologue, RmsNorm):
            buffers["norm"] = Extent("norm", 0, -(-op.w.k // 4) * 16)
            params["epsilon"] = int(np.float32(prologue.epsilon).view(np.uint32))
        elif isinstance(prologue, Glu):
            view, dtype = self._specs["x"]
            ups = view._replace(offset=view.offset + prologue.up).part([tokens])
            up = window("x", TensorSpec(ups, dtype), self._caps)
            buffers["up"], params["up_offset"] = up.extent, up.params["x_offset"]
        if op.route and self._inner_route():
            own = route_operands(op.route, tokens, self._caps)
            buffers, params = own[0] | buffers, own[1] | params
        return buffers | self._scratch, params

    def _products(
        self,
        slab: int,
        tokens: range,
        rows: range,
        buffers: dict[str, Extent],
        params: dict[str, int],
    ) -> Iterator[Dispatch]:
        op, caps, kernel, packing = self._op, self._caps, self._kernel, self._packing
        n, groups, output = len(rows), self._groups(len(tokens)), _output(op, caps)
        own_buffers, own_params = _bound(self._specs, tokens, rows, caps)
        buffers, params = buffers | own_buffers, params | own_params
        params |= {**slab_params(packing, n, op.w.k), "w_pitch": packing.pitch(n, op.w.k) // 16}
        if op.bias:
            buffers["bias"], own_params = window(
                "bias", op.bias.part(range(op.matrices), rows), caps
            )
            params |= own_params

        into, to, written = buffers, params, output
        if self._adds:
            into, written = buffers | {"y": buffers["partial"]}, Output(in_fours=not n % 4)
            to = params | {"y_offset": 0, "y_token_stride": op.slots * n, "y_slot_stride": n}
            to |= {"y_column_stride": 1, "y_split_stride": groups.pairs * n}
        x, row_blocks = None if self._order else self._input, -(-n // kernel.block_n)
        route = None if self._grouped else self._inner_route()
        operands = Operands(packing, x, written, caps.f16_subnormals)
        shader: RoutedProduct | SummedProduct = RoutedProduct(
            Product(kernel, operands), op.slots, self._sharing, route
        )
        grid = row_blocks, groups.blocks, self.splits
        if op.routing.summed:
            shader = SummedProduct(Product(kernel, replace(operands, slots=op.slots)), op.slots)
            grid, to = (len(tokens), row_blocks, 1), to | {"m": len(tokens)}
        for bank, (count, stop) in enumerate(zip(op.w.banks, accumulate(op.w.banks), strict=True)):
            w = Extent(f"w{bank * len(op.w.slabs) + slab}", 0, packing.bank_bytes(count, n, op.w.k))
            own_params = {"first_expert": stop - count, "bank": count}
            yield Dispatch(shader, into | {"w": w}, to | own_params, grid)
        if self._adds:
            adder = AddSplits(self.splits, output, caps.f16_subnormals)
            grid, params = (-(-n // adder.block_n), groups.pairs, 1), params | {"m": groups.pairs}
            yield Dispatch(RoutedAddSplits(adder, op.slots), buffers, params, grid)


class SummedSchedule:
    """`product` is that of the op unsummed. Its y goes to scratch, and a last pass sums that."""

    def __init__(self, op: RoutedMatmul, caps: Caps, product: Schedule) -> None:
        self._op, self._caps, self._product, self.splits = op, caps, product, product.splits
        self._start = _aligned(product.scratch_bytes)
        self.scratch_bytes = self._start + _aligned(4 * op.m * op.slots * op.w.n)
        if self.scratch_bytes > caps.max_buffer_bytes:
            raise SizeError(
                f"The experts' results need {self.scratch_bytes:,} bytes, and a buffer of "
                f"{caps.name} holds {caps.max_buffer_bytes:,}. Pass fewer tokens at a time."
            )

    def dispatches(self) -> Iterator[Dispatch]:
        yield from moved(self._product.dispatches(), {"y": ("scratch", self._start)})
        yield from moved(self._sums(), {"partial": ("scratch", self._start)})

    def _sums(self) -> Iterator[Dispatch]:
        op, caps, n = self._op, self._caps, self._op.w.n
        specs = {name: it for name, it in _by_token(op).items() if name not in ("x", "ids")}
        specs["partial"] = TensorSpec(View.contiguous((op.m, op.slots, n)), F32)
        output = replace(_output(op, caps), bias=None, activation=None)
        shader = AddSlots(op.slots, output, caps.f16_subnormals)
        for (tokens,) in boxes((op.m,), fitting_box((min(op.m, caps.max_grid),), specs, caps)):
            buffers, params = _bound(specs, tokens, range(n), caps)
            grid = -(-n // shader.block_n), len(tokens), 1
            yield Dispatch(shader, buffers, params | {"m": len(tokens), "n": n}, grid)
