"""Each operation of the IR as a WGSL statement.

Every value is a `let`, constants too. That keeps them out of WGSL's constant evaluation, where an
overflow or an infinity is a compile error.
"""

from anygemm.core.errors import KernelError
from anygemm.lang.ir import Array, Op, Program
from anygemm.lang.types import Type
from anygemm.lang.wgsl.spelling import bitcast, identifier, literal, part, type_name
from anygemm.lang.wgsl.storage import Storage

# {0}, {1} and {2} are the arguments.
_EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "mod": "{0} % {1}",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "{0} << {1}",
    "shr": "{0} >> {1}",
    "count_ones": "countOneBits({0})",
    "eq": "{0} == {1}",
    "ne": "!({0} == {1})",  # `!=` may be false for a NaN
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "neg": "-{0}",
    "abs": "abs({0})",
    "exp": "exp({0})",
    "exp2": "exp2({0})",
    "inverse_sqrt": "inverseSqrt({0})",
    "fma": "fma({0}, {1}, {2})",
    "select": "select({2}, {1}, {0})",
    "unpack_half": "unpack2x16float({0})",
    "pack_half": "pack2x16float({0})",
    "dot4": "dot4I8Packed({0}, {1})",
    "subgroup_add": "subgroupAdd({0})",
    "subgroup_max": "subgroupMax({0})",
    "subgroup_shuffle": "subgroupShuffle({0}, {1})",
    "get": "{0}",
}
_ATOMICS = {"atomic_and": "atomicAnd", "atomic_or": "atomicOr"}
# The entry point's argument, and the axis to take from it if it has three.
_BUILTINS = {
    "invocation": ("local_invocation_id", ".x"),
    "workgroup_x": ("workgroup_id", ".x"),
    "workgroup_y": ("workgroup_id", ".y"),
    "workgroup_z": ("workgroup_id", ".z"),
    "subgroup": ("subgroup_id", ""),
    "lane": ("subgroup_invocation_id", ""),
    "subgroup_size": ("subgroup_size", ""),
}


def to_wgsl(program: Program, *, immediates: bool = False) -> str:
    """A compute shader whose entry point is `main`.

    Buffer i is binding i of group 0, and must be bound in whole multiples of 16 bytes. The
    parameters are consecutive u32: immediates, or else a uniform buffer at the next binding.
    There is no `enable subgroups`, which wgpu rejects.
    """
    for wanted, what in [
        (any(op.name.startswith("matrix_") for op in program.walk()), "cooperative matrices"),
        (program.subgroup_size is not None, "a fixed subgroup size"),
    ]:
        if wanted:
            raise KernelError(f"`{program.name}` needs {what}, which WGSL cannot ask for.")
    return _Printer(program).print(immediates)


class _Printer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.names: dict[Op, str] = {}
        self.constants: dict[str, str] = {}  # names, by literal
        self.arguments: dict[str, str] = {}  # types, by built-in
        self.params = [identifier("p", i, name) for i, name in enumerate(program.params)]
        accesses = [op for op in program.walk() if isinstance(op.attr, Array)]
        self.buffers = [
            Storage.serving(
                identifier("b", i, slot.name), [op for op in accesses if op.attr.binding == i]
            )
            for i, slot in enumerate(program.buffers)
        ]
        self.shared = {
            array: Storage(identifier("s", i, array.name), array.element)
            for i, array in enumerate(program.shared)
        }

    def print(self, immediates: bool) -> str:
        body = self.block(self.program.body)
        arguments = [f"@builtin({name}) {name}: {of}" for name, of in self.arguments.items()]
        lines = [
            *self.declarations(immediates),
            f"@compute @workgroup_size({self.program.invocations})",
            f"fn main({', '.join(arguments)}) {{",
            *(f"  let {name} = {text};" for text, name in self.constants.items()),
            *body,
            "}",
        ]
        return "\n".join(lines) + "\n"

    def declarations(self, immediates: bool) -> list[str]:
        program = self.program
        types = [op.type for op in program.walk()] + [array.element for array in program.shared]
        lines = ["enable f16;"] if any(of and of.kind == "f16" for of in types) else []
        for i, (slot, buffer) in enumerate(zip(program.buffers, self.buffers, strict=True)):
            space = f"var<storage, {'read_write' if slot.writable else 'read'}>"
            lines.append(f"@group(0) @binding({i}) {space} {buffer.name}: {buffer.declared_type};")
        if self.params:
            uniform = f"@group(0) @binding({len(self.buffers)}) var<uniform>"
            lines.append(f"struct Params {{ {', '.join(f'{it}: u32' for it in self.params)} }}")
            lines.append(f"{'var<immediate>' if immediates else uniform} params: Params;")
        for array, storage in self.shared.items():
            of = f"array<{type_name(array.element)}, {array.length}>"
            lines.append(f"var<workgroup> {storage.name}: {of};")
        return lines

    def block(self, ops: list[Op] | None) -> list[str]:
        return [f"  {line}" for op in ops or () for line in self.statements(op)]

    def statements(self, op: Op) -> list[str]:
        args = [self.names[arg] for arg in op.args]
        name = self.names[op] = f"v{len(self.names)}"
        match op.name:
            case "const":
                text = literal(_type(op), op.attr)
                self.names[op] = self.constants.setdefault(text, f"c{len(self.constants)}")
                return []
            case "var":
                return [f"var {name} = {args[0]};"]
            case "set":
                return [f"{args[0]} = {args[1]};"]
            case "store":
                return self.storage(op.attr).store(op.attr.element, *args)
            case "atomic_and" | "atomic_or":
                return [
                    f"{_ATOMICS[op.name]}(&{self.storage(op.attr).name}[{args[0]}], {args[1]});"
                ]
            case "loop":
                start, stop, step = args
                header = f"for (var {name} = {start}; {name} < {stop}; {name} += {step}) {{"
                return [header, *self.block(op.block), "}"]
            case "if":
                return [f"if {args[0]} {{", *self.block(op.block), "}"]
            case "barrier":
                return ["workgroupBarrier();"]
        return [f"let {name} = {self.expression(op, args)};"]

    def expression(self, op: Op, args: list[str]) -> str:
        match op.name:
            case "param":
                return f"params.{self.params[op.attr]}"
            case "builtin":
                argument, axis = _BUILTINS[op.attr]
                self.arguments[argument] = "vec3<u32>" if axis else "u32"
                return argument + axis
            case "convert" | "vector":
                return f"{type_name(_type(op))}({', '.join(args)})"
            case "bitcast":
                return bitcast(args[0], _type(op.args[0]), _type(op))
            case "extract":
                return part(args[0], _type(op.args[0]), op.attr, 1)
            case "load":
                return self.storage(op.attr).load(op.attr.element, args[0])
            case "xor" if _type(op).kind == "bool":
                return f"{args[0]} != {args[1]}"
        return _EXPRESSIONS[op.name].format(*args)

    def storage(self, array: Array) -> Storage:
        return self.shared[array] if array.binding is None else self.buffers[array.binding]


def _type(op: Op) -> Type:
    assert isinstance(op.type, Type)
    return op.type
