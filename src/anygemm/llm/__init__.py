"""Language models from GGUF files. Text needs the `llm` extra; token ids do not."""

from anygemm.llm.model import Model
from anygemm.llm.text.tokenizer import Tokenizer

__all__ = ["Model", "Tokenizer"]
