"""The weight formats, by their GGUF names."""

from anygemm.core.errors import FormatError
from anygemm.formats.base import Format
from anygemm.formats.dense import BF16, F16, F32
from anygemm.formats.q4_q5 import Nibbles
from anygemm.formats.q4_q5_k import SubBlockNibbles
from anygemm.formats.q6_k import Q6_K
from anygemm.formats.q8_0 import Q8_0

FORMATS: dict[str, Format] = {
    entry.name: entry
    for entry in (
        F32(),
        F16(),
        BF16(),
        Nibbles(bits=4, has_minimum=False),
        Nibbles(bits=4, has_minimum=True),
        Nibbles(bits=5, has_minimum=False),
        Nibbles(bits=5, has_minimum=True),
        Q8_0(),
        SubBlockNibbles(bits=4),
        SubBlockNibbles(bits=5),
        Q6_K(),
    )
}


def find_format(name: str) -> Format:
    found = FORMATS.get(name.upper()) if isinstance(name, str) else None
    if found is None:
        raise FormatError(
            f"anygemm cannot multiply by the format {name!r}. It takes {', '.join(FORMATS)}; "
            "llama-quantize converts a model to one of them."
        )
    return found
