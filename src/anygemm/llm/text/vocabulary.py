"""A file's tokens: their kinds, those that begin and end a text, and the bytes of each."""

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from anygemm.core.errors import FormatError

SPACE_MARK = "▁"  # SentencePiece's spelling of a space
_LONGEST_TOKEN = 4096  # characters; real ones reach about a thousand, and `tokenizers` has a limit

# Files often declare only one of the tokens that end an answer, so these also count by name.
_ENDINGS = frozenset(
    """
    <|endoftext|> <|end_of_text|> <|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|end|> <|EOT|> <EOT>
    _<EOT> [EOT] [EOS] </s> <eos> <end_of_turn> <turn|> <|tool_response> <|return|> <|call|>
    <|calls|> <|flush|> <end_of_utterance> <｜end▁of▁sentence｜> <|fim_pad|> <fim-pad> <fim_pad>
    <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame> <|file_sep|>
    """.split()  # noqa: SIM905
)
_DECLARED_ENDINGS = "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
# Each kind of tokeniser, and its BOS, EOS and unknown token where the file names none.
_MODELS = {
    "gpt2": (None, None, None),
    "llama": (1, 2, 0),
    "gemma4": (None, None, None),
    "bert": (101, 102, 100),
    "t5": (None, 1, 2),
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Kind(IntEnum):
    """As `gguf.TokenType`, which is slow to import for every command."""

    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def _byte_spellings() -> dict[str, bytes]:
    """Byte-level BPE spells a visible byte as itself, and the others from U+0100 up."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    spellings = {chr(byte): byte for byte in visible}
    spellings |= {chr(0x100 + place): byte for place, byte in enumerate(others)}
    return {char: bytes([byte]) for char, byte in spellings.items()}


_BYTE_OF = _byte_spellings()


def has_vocabulary(metadata: Mapping[str, Any]) -> bool:
    return metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")


def damaged(problem: str) -> FormatError:
    return FormatError(
        f"The model's vocabulary is damaged: {problem}. Download or convert the model again."
    )


class Vocabulary:
    """The `tokenizer.ggml.*` keys, checked."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.model = model = self.setting("model", "")
        if model not in _MODELS:
            raise FormatError(
                f"The model's tokeniser is {model!r:.40}, and anygemm has {', '.join(_MODELS)}. "
                "Use a model of another family."
            )
        self.byte_level = model == "gpt2"
        self.adds_space = model == "bert" or (
            model in ("llama", "t5") and self.setting("add_space_prefix", model == "llama")
        )
        self._is_phi3 = bool(re.search("phi-?3", str(metadata.get("general.name")), re.I))
        self.tokens: list[str] = self.array("tokens", str)
        if not self.tokens:
            raise damaged("it has no tokens")
        if (longest := max(map(len, self.tokens))) > _LONGEST_TOKEN:
            raise damaged(
                f"a token of {longest:,} characters passes the limit of {_LONGEST_TOKEN:,}"
            )

        bos, eos, unknown = _MODELS[model]
        if model == "bert":  # "seperator" is the key's spelling
            bos, eos = self._id("cls", bos), self._id("seperator", eos)
        self.bos, self.eos = self._id("bos", bos), self._id("eos", eos)
        self.unknown = self._id("unknown", unknown)
        declared = {self.eos, *map(self._id, _DECLARED_ENDINGS)}
        named = {token: id for id, token in enumerate(self.tokens) if token in _ENDINGS}
        if "<|call|>" in named or "<|calls|>" in named:
            named.pop("<|end|>", None)  # it ends one message of several in an answer
        if "<end_of_turn>" in named or "<turn|>" in named:
            named.pop("</s>", None)  # Gemma's is the HTML tag
        self.stops = frozenset(id for id in declared | {*named.values()} if id is not None)

        if "tokenizer.ggml.token_type" in metadata:
            self.kinds: list[int] = list(self.array("token_type", int, len(self.tokens)))
        else:
            self.kinds = [self._guess_kind(id) for id in range(len(self.tokens))]
        for token, id in named.items():
            if token != "</s>" or self.kinds[id] != Kind.NORMAL:  # Qwen's is an ordinary word
                self.kinds[id] = Kind.CONTROL

    def scores(self) -> list[float]:
        return list(self.array("scores", (float, int), len(self.tokens)))

    def strips_after(self, token: str) -> bool:
        """Whether an added token swallows the white space after it. No key records that."""
        return self._is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")

    def setting(self, name: str, default: Any) -> Any:
        """A value of the default's type."""
        value = self._metadata.get(f"tokenizer.ggml.{name}", default)
        if type(value) is not type(default):
            raise damaged(f"tokenizer.ggml.{name} is {value!r:.40}")
        return value

    def array(self, name: str, kind: type | tuple[type, ...], length: int | None = None) -> Any:
        key = f"tokenizer.ggml.{name}"
        values = self._metadata.get(key)
        # A GGUF array has one type, so its first item speaks for all.
        if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
            raise damaged(f"{key} is missing or has the wrong type")
        if length is not None and len(values) != length:
            raise damaged(f"{key} has {len(values)} entries for {length} tokens")
        return values

    def ids_of_kind(self, *kinds: int) -> dict[str, int]:
        wanted = set(map(int, kinds))
        pairs = enumerate(zip(self.tokens, self.kinds, strict=True))
        return {token: id for id, (token, kind) in pairs if token and kind in wanted}

    def piece(self, id: int) -> bytes:
        """What a token adds to an answer, which may be part of a character, or nothing."""
        token, kind = self.tokens[id], self.kinds[id]
        if kind == Kind.BYTE and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if kind == Kind.USER_DEFINED:
            return token.encode()
        if kind != Kind.NORMAL:
            return b""
        if self.byte_level:
            return b"".join(_BYTE_OF.get(char) or char.encode() for char in token)
        return token.replace(SPACE_MARK, " ").encode()

    def _id(self, name: str, default: int | None = None) -> int | None:
        key = f"tokenizer.ggml.{name}_token_id"
        id = self._metadata.get(key, default if (default or 0) < len(self.tokens) else None)
        if id is None or id in (-1, 2**32 - 1):  # how converters write "none"
            return None
        if type(id) is not int or not 0 <= id < len(self.tokens):
            raise damaged(f"{key} is {id!r:.40}, and there are {len(self.tokens)} tokens")
        return id

    def _guess_kind(self, id: int) -> int:
        if id in self.stops or id in (self.bos, self.unknown):
            return Kind.CONTROL
        is_byte = not self.byte_level and _BYTE_TOKEN.fullmatch(self.tokens[id])
        return Kind.BYTE if is_byte else Kind.NORMAL
