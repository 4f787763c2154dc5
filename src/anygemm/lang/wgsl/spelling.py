"""How WGSL spells types, names, constants and changes of type."""

import re
import struct
from collections.abc import Sequence

from anygemm.lang.types import Type, u32


def type_name(of: Type) -> str:
    return of.kind if of.width == 1 else f"vec{of.width}<{of.kind}>"


def identifier(prefix: str, number: int, name: str) -> str:
    """A name that is unique, and none of WGSL's hundreds of reserved words."""
    return f"{prefix}{number}_{re.sub('[^A-Za-z0-9]', '_', name)}"


def literal(of: Type, number: float) -> str:
    if of.kind == "bool":
        return "true" if number else "false"
    if of.kind == "u32":
        return f"{int(number)}u"
    if of.kind == "i32":  # the lowest has no literal with a suffix
        return f"i32({(int(number) + 2**31) % 2**32 - 2**31})"
    code, suffix = ("f", "f") if of.kind == "f32" else ("e", "h")
    (rounded,) = struct.unpack(code, struct.pack(code, number))
    return f"{rounded!r}{suffix}"


def joined(of: Type, parts: Sequence[str]) -> str:
    """A value from scalars or shorter vectors."""
    return parts[0] if len(parts) == 1 else f"{type_name(of)}({', '.join(parts)})"


def part(value: str, of: Type, first: int, count: int) -> str:
    """Some neighbouring components of a value."""
    return value if count == of.width else f"{value}.{'xyzw'[first : first + count]}"


def bitcast(value: str, source: Type, target: Type) -> str:
    """wgpu's `bitcast` cannot change the size of a component, so f16 passes through f32."""
    if source == target:
        return value
    words = Type("u32", source.nbytes // 4)
    if source.kind == "f16":
        pairs = [part(value, source, 2 * i, 2) for i in range(words.width)]
        packed = joined(words, [f"pack2x16float(vec2<f32>({pair}))" for pair in pairs])
        return bitcast(packed, words, target)
    if target.kind == "f16":
        each = [part(value, source, i, 1) for i in range(words.width)]
        pairs = [f"unpack2x16float({bitcast(word, source.scalar, u32)})" for word in each]
        return joined(target, [f"vec2<f16>({pair})" for pair in pairs])
    return f"bitcast<{type_name(target)}>({value})"
