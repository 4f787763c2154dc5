"""`prepare` with a post-norm, whose two reductions would each wait for memory.

A workgroup takes a whole token and loads all of it at once, so that it waits only once. Every part
gets the token's one exponent.
"""

from dataclasses import dataclass
from functools import reduce

from anygemm.kernels.matmul.parts.activations import Input, InputReader, add_squares
from anygemm.kernels.matmul.parts.post_norm import Joining
from anygemm.kernels.matmul.parts.prepared import PreparedOrder, narrow_octet
from anygemm.kernels.matmul.parts.scaling import exponent_for, factor_of, magnitude_bits
from anygemm.kernels.matmul.quantized.prepare import Prepare, largest_of, over_workgroup
from anygemm.lang import Builder, Program, Value, f32, loop, typed, u32, u32x4, when


@dataclass(frozen=True)
class PrepareJoining:
    name = Prepare.name
    x: Input
    order: PreparedOrder
    f16_subnormals: bool
    subgroup_size: int
    subgroups: int  # at most `subgroup_size`
    held: int  # octets for each invocation, which together are all of a token's

    def grid(self, tokens: int, k_tiles: int) -> tuple[int, int, int]:
        return tokens, 1, 1

    def program(self) -> Program:
        order, threads = self.order, self.subgroups * self.subgroup_size
        with Builder(
            self.name, threads, subgroup_size=self.subgroup_size, f16_subnormals=self.f16_subnormals
        ) as b:
            x, prepared = InputReader(b, self.x), b.buffer("prepared", u32x4, writable=True)
            token, k_tiles = b.workgroup[0], b.param("k_tiles")
            row, joining = x.row(token), Joining(b, self.x)
            places = [order.place(b.invocation + i * threads) for i in range(self.held)]
            starts = [order.first_k(*it) for it in places]
            branches = [x.octet(row, k) for k in starts]
            streams = [joining.fetch(row, k) for k in starts]
            ones = [typed(1.0, f32)] * 8
            weights = [x.weighted(ones, k) if x.has_norm else ones for k in starts]

            joining.find_scale(_squares(branches))
            sums = list(map(joining.joined, branches, streams))
            held = [
                [value * weight for value, weight in zip(*it, strict=True)]
                for it in zip(sums, weights, strict=True)
            ]
            largest = largest_of([value for values in held for value in values])
            bound, total = over_workgroup(b, largest, _squares(sums) if x.has_norm else None)
            scale = typed(1.0, f32) if total is None else x.norm_scale(total)
            exponent = exponent_for(magnitude_bits(bound.bitcast(f32) * scale))
            factor = factor_of(exponent)

            for place, k, joined, values in zip(places, starts, sums, held, strict=True):
                with when(place[0] < k_tiles):
                    normed = [value * scale for value in values]
                    prepared[order.at(token, k_tiles, *place)] = narrow_octet(normed, factor)
                with when(k < b.param("k")):
                    joining.write(row, k, joined)
            with loop(b.invocation, order.parts, threads) as part:
                prepared.view(u32)[b.param("x_scales") + token * order.parts + part] = exponent
        return b.program


def _squares(octets: list[list[Value]]) -> Value:
    return reduce(lambda total, octet: add_squares(octet, total), octets, typed(0.0, f32))
