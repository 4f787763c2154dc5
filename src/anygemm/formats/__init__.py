"""The weight formats, by their GGUF names."""

from itertools import product

from anygemm.core.errors import FormatError
from anygemm.formats.base import Format
from anygemm.formats.dense import BF16, F16, F32
from anygemm.formats.fp4 import MXFP4, NVFP4
from anygemm.formats.iq1 import IQ1_M, IQ1_S
from anygemm.formats.iq2_iq3 import IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS
from anygemm.formats.iq4 import IQ4_NL, IQ4_XS
from anygemm.formats.nbits import NBits
from anygemm.formats.q2_k import Q2_K
from anygemm.formats.q3_k import Q3_K
from anygemm.formats.q4_q5 import Nibbles
from anygemm.formats.q4_q5_k import SubBlockNibbles
from anygemm.formats.q6_k import Q6_K
from anygemm.formats.q8_0 import Q8_0
from anygemm.formats.ternary import TQ1_0, TQ2_0

_OF_ONNX = {it.name: it for it in (NBits(*key) for key in product((4, 8), (16, 32), (False, True)))}


class _Formats(dict[str, Format]):
    """It lists GGUF's, which are those that users name. Indexing also finds ONNX's."""

    def __missing__(self, name: str) -> Format:
        return _OF_ONNX[name]


FORMATS = _Formats(
    (entry.name, entry)
    for entry in (
        F32(),
        F16(),
        BF16(),
        Nibbles(bits=4, has_minimum=False),
        Nibbles(bits=4, has_minimum=True),
        Nibbles(bits=5, has_minimum=False),
        Nibbles(bits=5, has_minimum=True),
        Q8_0(),
        Q2_K(),
        Q3_K(),
        SubBlockNibbles(bits=4),
        SubBlockNibbles(bits=5),
        Q6_K(),
        IQ1_S(),
        IQ1_M(),
        IQ2_XXS(),
        IQ2_XS(),
        IQ2_S(),
        IQ3_XXS(),
        IQ3_S(),
        IQ4_NL(),
        IQ4_XS(),
        TQ1_0(),
        TQ2_0(),
        MXFP4(),
        NVFP4(),
    )
)


def find_format(name: str) -> Format:
    found = FORMATS.get(name.upper()) if isinstance(name, str) else None
    if found is None:
        raise FormatError(
            f"anygemm cannot multiply by the format {name!r}. It takes {', '.join(FORMATS)}; "
            "llama-quantize converts a model to one of them."
        )
    return found
