"""The numbers in use from the SPIR-V specification, under its own names."""

from enum import IntEnum


class Code(IntEnum):
    """Opcodes."""

    Name = 5
    Extension = 10
    ExtInstImport = 11
    ExtInst = 12
    MemoryModel = 14
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
    TypeVoid = 19
    TypeBool = 20
    TypeInt = 21
    TypeFloat = 22
    TypeVector = 23
    TypeArray = 28
    TypeRuntimeArray = 29
    TypeStruct = 30
    TypePointer = 32
    TypeFunction = 33
    ConstantTrue = 41
    ConstantFalse = 42
    Constant = 43
    ConstantComposite = 44
    Function = 54
    FunctionEnd = 56
    Variable = 59
    Load = 61
    Store = 62
    AccessChain = 65
    Decorate = 71
    MemberDecorate = 72
    CompositeConstruct = 80
    CompositeExtract = 81
    ConvertFToU = 109
    ConvertFToS = 110
    ConvertSToF = 111
    ConvertUToF = 112
    FConvert = 115
    Bitcast = 124
    FNegate = 127
    IAdd = 128
    FAdd = 129
    ISub = 130
    FSub = 131
    IMul = 132
    FMul = 133
    UDiv = 134
    FDiv = 136
    UMod = 137
    LogicalNotEqual = 165
    LogicalOr = 166
    LogicalAnd = 167
    Select = 169
    IEqual = 170
    INotEqual = 171
    ULessThan = 176
    SLessThan = 177
    ULessThanEqual = 178
    SLessThanEqual = 179
    FOrdEqual = 180
    FUnordNotEqual = 183
    FOrdLessThan = 184
    FOrdLessThanEqual = 188
    ShiftRightLogical = 194
    ShiftRightArithmetic = 195
    ShiftLeftLogical = 196
    BitwiseOr = 197
    BitwiseXor = 198
    BitwiseAnd = 199
    BitCount = 205
    ControlBarrier = 224
    AtomicIAdd = 234
    AtomicAnd = 240
    AtomicOr = 241
    LoopMerge = 246
    SelectionMerge = 247
    Label = 248
    Branch = 249
    BranchConditional = 250
    Return = 253
    GroupNonUniformShuffle = 345
    GroupNonUniformIAdd = 349
    GroupNonUniformFAdd = 350
    GroupNonUniformSMax = 356
    GroupNonUniformUMax = 357
    GroupNonUniformFMax = 358
    SDot = 4450
    TypeCooperativeMatrixKHR = 4456
    CooperativeMatrixLoadKHR = 4457
    CooperativeMatrixStoreKHR = 4458
    CooperativeMatrixMulAddKHR = 4459
    CooperativeMatrixLengthKHR = 4460


class Glsl(IntEnum):
    """Instructions of the GLSL.std.450 set."""

    FAbs = 4
    Exp = 27
    Exp2 = 29
    InverseSqrt = 32
    FMin = 37
    UMin = 38
    SMin = 39
    FMax = 40
    UMax = 41
    SMax = 42
    Fma = 50
    PackHalf2x16 = 58
    UnpackHalf2x16 = 62


class Capability(IntEnum):
    Shader = 1
    Float16 = 9
    GroupNonUniform = 61
    GroupNonUniformArithmetic = 63
    GroupNonUniformShuffle = 65
    StorageBuffer16BitAccess = 4433
    DenormPreserve = 4464
    SignedZeroInfNanPreserve = 4466
    RoundingModeRTE = 4467
    VulkanMemoryModel = 5345
    PhysicalStorageBufferAddresses = 5347
    DotProductInput4x8BitPacked = 6018
    DotProduct = 6019
    CooperativeMatrixKHR = 6022


class Storage(IntEnum):
    Input = 1
    Workgroup = 4
    Function = 7
    PushConstant = 9
    StorageBuffer = 12
    PhysicalStorageBuffer = 5349


class Decoration(IntEnum):
    Block = 2
    ArrayStride = 6
    BuiltIn = 11
    Restrict = 19
    Aliased = 20
    NonWritable = 24
    Binding = 33
    DescriptorSet = 34
    Offset = 35
    NoContraction = 42


class BuiltIn(IntEnum):
    WorkgroupId = 26
    LocalInvocationId = 27
    SubgroupSize = 36
    SubgroupId = 40
    SubgroupLocalInvocationId = 41


class Scope(IntEnum):
    Device = 1
    Workgroup = 2
    Subgroup = 3
    QueueFamily = 5


class Mode(IntEnum):
    """Execution modes."""

    LocalSize = 17
    DenormPreserve = 4459
    SignedZeroInfNanPreserve = 4461
    RoundingModeRTE = 4462


class MemoryAccess(IntEnum):
    """Bits of a memory operand."""

    Aligned = 0x02
    MakePointerAvailable = 0x08
    MakePointerVisible = 0x10
    NonPrivatePointer = 0x20


MAGIC, VERSION_1_5 = 0x07230203, 0x00010500
LOGICAL_ADDRESSING, PHYSICAL_ADDRESSING = 0, 5348
GLSL450_MODEL, VULKAN_MODEL, GL_COMPUTE = 1, 3, 5
NO_CONTROL, DONT_UNROLL = 0, 2
RELAXED, ACQUIRE_RELEASE, UNIFORM_MEMORY, WORKGROUP_MEMORY = 0, 0x8, 0x40, 0x100
REDUCE = 0
PACKED_4X8_BIT = 0
ROW_MAJOR, COLUMN_MAJOR = 0, 1
MATRIX_USES = {"a": 0, "b": 1, "sum": 2}
