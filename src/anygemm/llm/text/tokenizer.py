"""Text to token ids and back, by a file's vocabulary."""

import os
import re
from collections.abc import Collection, Iterable
from typing import Self

import numpy as np

from anygemm.core.errors import ArgumentError, IndexingError
from anygemm.gguf_file import open_gguf
from anygemm.llm import hub
from anygemm.llm.text.subwords import ENCODERS, pre_tokenizer
from anygemm.llm.text.vocabulary import Kind, Vocabulary, has_vocabulary


class Tokenizer:
    """A GGUF file's tokeniser. Get one from `Tokenizer.from_gguf` or `Model.tokenizer`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, model = vocabulary, vocabulary.model
        self._encode_plain = ENCODERS[model](vocabulary)
        adds_bos = pre_tokenizer(vocabulary).adds_bos if model == "gpt2" else model != "t5"
        # These two take theirs whatever a converter wrote.
        adds_bos = model in ("bert", "gemma4") or vocabulary.setting("add_bos_token", adds_bos)
        adds_eos = model == "bert" or vocabulary.setting("add_eos_token", model == "t5")
        self._bos = vocabulary.bos if adds_bos else None
        self._eos = vocabulary.eos if adds_eos else None

        # Matched here, since `tokenizers` gives added tokens ids of its own choosing.
        self._added = vocabulary.ids_of_kind(Kind.CONTROL, Kind.USER_DEFINED, Kind.UNKNOWN)
        longest_first = sorted(self._added, key=len, reverse=True)
        self._at_added = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # Other user-defined tokens are words, tags and runs of spaces, which any text may hold.
        self._special = {
            token
            for token, id in self._added.items()
            if vocabulary.kinds[id] != Kind.USER_DEFINED or token[:2] == "<|" or token[-2:] == "|>"
        }

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str]) -> Self:
        """It needs no weights and no device."""
        with open_gguf(hub.local_path(path)) as file:
            if not has_vocabulary(file.metadata):
                raise ArgumentError(f"{os.fsdecode(path)} has no vocabulary. Use another file.")
            return cls(Vocabulary(file.metadata))

    def encode(
        self, text: str, add_special: bool = True, *, parse_special: bool = True
    ) -> list[int]:
        """`add_special` adds the BOS and EOS that the model takes, unless the text has them.

        Without `parse_special`, the names of special tokens are text like any other.
        """
        check_text(text)
        ids = self._encode(text, () if parse_special else range(len(text)))
        if add_special:
            ids = self._after_bos(ids)
            if self._eos is not None and ids[self._bos is not None :][-1:] != [self._eos]:
                ids.append(self._eos)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Without control tokens, or the space that SentencePiece puts before a text."""
        if isinstance(ids, str | bytes) or not np.iterable(ids):
            raise ArgumentError(f"Token ids are a list of integers, and these are {ids!r:.60}.")
        text = b"".join(map(self.piece, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.vocabulary.adds_space else text

    def piece(self, id: int) -> bytes:
        """What a token adds to a text, which may be part of a character, or nothing."""
        if isinstance(id, bool) or not isinstance(id, int | np.integer):
            raise ArgumentError(f"A token id is an integer, and this is {id!r:.60}.")
        if not 0 <= id < len(self):
            raise IndexingError(f"The vocabulary has ids 0 to {len(self) - 1}, and got {id}.")
        return self.vocabulary.piece(id)

    def __len__(self) -> int:
        return len(self.vocabulary.tokens)

    def quoted(self, text: str, mark: str) -> str:
        """With a mark before each special token's name, which `prompt_ids` then leaves as text."""
        check_text(text)
        return self._at_added.sub(lambda it: mark * (it[0] in self._special) + it[0], text)

    def prompt_ids(self, text: str, mark: str | None = None) -> list[int]:
        """For a text that is to be continued, and so takes no EOS."""
        check_text(text)
        parts = text.split(mark) if mark else [text]
        quoted = set(np.cumsum([len(it) for it in parts[:-1]]).tolist())
        return self._after_bos(self._encode("".join(parts), quoted))

    def _after_bos(self, ids: list[int]) -> list[int]:
        return ids if self._bos is None or ids[:1] == [self._bos] else [self._bos, *ids]

    def _encode(self, text: str, quoted: Collection[int]) -> list[int]:
        ids: list[int] = []
        start, strips = 0, False
        for found in (*self._at_added.finditer(text), None):
            if found and found.start() in quoted and found[0] in self._special:
                continue
            plain = text[start : found.start() if found else None]
            if plain := plain.lstrip(" \t\n\r\f\v") if strips else plain:
                ids += self._encode_plain(plain)
            if found:
                ids.append(self._added[found[0]])
                start, strips = found.end(), self.vocabulary.strips_after(found[0])
        return ids


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise ArgumentError(f"Only a str can be tokenised, and this is {text!r:.60}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"The text is not valid Unicode: character {error.start} is {text[error.start]!a}. "
            "Decode its source with the right encoding."
        ) from None
