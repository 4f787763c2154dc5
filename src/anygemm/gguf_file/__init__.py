"""Reads GGUF files lazily: opening one parses its header and maps the rest."""

from anygemm.gguf_file.file import GgufFile, open_gguf
from anygemm.gguf_file.tensors import TensorInfo

__all__ = ["GgufFile", "TensorInfo", "open_gguf"]
