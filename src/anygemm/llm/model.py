"""A language model as users hold it."""

import os
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from typing import Self

from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError, SizeError
from anygemm.gguf_file import open_gguf
from anygemm.gguf_file.file import identity_of
from anygemm.llm import hub
from anygemm.llm.answers import Answer, stream
from anygemm.llm.chat import ChatTemplate, Messages, check_messages
from anygemm.llm.network import Network
from anygemm.llm.sampling import Sampling, check_count
from anygemm.llm.slots import Logits, Slots
from anygemm.llm.tokenizer import Tokenizer
from anygemm.llm.vocabulary import Vocabulary, has_vocabulary
from anygemm.runtime.device import Device
from anygemm.runtime.recipes import Recipe, Reopens

Prompt = str | Messages


class Model(Reopens):
    """A GGUF model on a device. `path` is a file, any shard of one, or `hf:owner/repo/file.gguf`.

    `context` is the most tokens that one sequence may hold. `precision` is that of the products;
    by default, activations are int8 where that is faster. Threads may share a model.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: Device | str | None = None,
        *,
        context: int | None = None,
        progress: bool = True,
        precision: str | None = None,
    ) -> None:
        on_hub = path if isinstance(path, str) and path.startswith(hub.PREFIX) else None
        if on_hub:
            path = hub.download(on_hub)
        self._tokenizer: Tokenizer | None = None
        self._template: ChatTemplate | None = None
        with open_gguf(path) as file:
            # Text comes first, so that a refusal costs no upload.
            if has_vocabulary(file.metadata):
                self._tokenizer = Tokenizer(Vocabulary(file.metadata))
                source = file.metadata.get("tokenizer.chat_template")
                if source and isinstance(source, str):
                    self._template = ChatTemplate(source, self._tokenizer.vocabulary)
            network = Network(file, device, context, progress, precision)
            absolute, self._fingerprint = identity_of(file)
            self._source = on_hub or absolute
        self._path, self._context, self._device = os.fsdecode(path), network.context, network.device
        self._slots, self._precision = Slots(network), precision

    @property
    def context(self) -> int:
        return self._context

    @property
    def device(self) -> Device:
        return self._device

    @property
    def chat_template(self) -> str | None:
        """The file's Jinja template. Without one, the model takes no messages."""
        return self._template.source if self._template else None

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` would run: special tokens are parsed, and BOS is added once."""
        return self._require_tokenizer().encode(text)

    def logits(self, ids: ArrayLike) -> Logits:
        """float32 [len(ids), vocabulary]; row i scores the token that follows `ids[: i + 1]`."""
        return self._slots.all_logits(ids)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        seed: int | None = None,
    ) -> Generator[str, None, None]:
        """Streams the continuation of a str, or the answer to a list of messages.

        Arguments are checked at once; the device works only as the text is read.
        """
        answers = self._answers([prompt], Sampling(temperature, top_k, top_p), max_tokens, seed)
        return (text for _, text in stream(answers, self._slots, parallel=1))

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int | None = None,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        seed: int | None = None,
        parallel: int = 8,
    ) -> list[str]:
        """The whole answer to each prompt. Prompt i is sampled with `seed + i`.

        Up to `parallel` prompts run at once.
        """
        if (
            isinstance(prompts, str)
            or not isinstance(prompts, Sequence)
            or any(isinstance(prompt, Mapping) for prompt in prompts)
        ):
            raise ArgumentError(
                "generate_batch takes a list of prompts, each a str or a list of messages, and got "
                f"{prompts!r:.60}. For one prompt, use `generate`."
            )
        check_count("parallel", parallel, 1)
        answers = self._answers(prompts, Sampling(temperature, top_k, top_p), max_tokens, seed)
        pieces: list[list[str]] = [[] for _ in answers]
        for index, text in stream(answers, self._slots, parallel):
            pieces[index].append(text)
        return ["".join(each) for each in pieces]

    def close(self) -> None:
        """Frees the weights and the KV cache. The device stays open."""
        self._slots.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe(self) -> str:
        return f"{self._path!r} on {self._device.id}, context {self._context}"

    def _recipe(self) -> Recipe:
        make = partial(
            Model, self._source, context=self._context, progress=False, precision=self._precision
        )
        return Recipe(make, self._source, self._fingerprint)

    def _answers(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        max_tokens: int | None,
        seed: int | None,
    ) -> list[Answer]:
        self._slots.network()  # refuses a closed model
        tokenizer = self._require_tokenizer()
        for name, value in (("max_tokens", max_tokens), ("seed", seed)):
            if value is not None:
                check_count(name, value, 0)
        return [
            Answer(
                self._prompt_ids(prompt, f"Prompt {index}" if len(prompts) > 1 else "The prompt"),
                tokenizer.vocabulary,
                sampling,
                seed=None if seed is None else int(seed) + index,
                max_tokens=None if max_tokens is None else int(max_tokens),
                context=self._context,
                # SentencePiece starts a text with a space, which is no part of a message.
                drops_space=tokenizer.adds_space and not isinstance(prompt, str),
            )
            for index, prompt in enumerate(prompts)
        ]

    def _prompt_ids(self, prompt: Prompt, name: str) -> list[int]:
        if not isinstance(prompt, str):
            check_messages(prompt)
            if self._template is None:
                raise ArgumentError(
                    f"{self._path} has no chat template, so it cannot take messages. Give it "
                    "plain text to continue, or use the instruction-tuned model."
                )
            prompt = self._template.render(prompt)
        ids = self.tokenize(prompt)
        if not ids:
            raise ArgumentError(f"{name} is empty, and this model adds no BOS. Give it some text.")
        if len(ids) > self._context:
            raise SizeError(
                f"{name} has {len(ids):,} tokens, and the context holds {self._context:,}. Shorten "
                "it, or load the model with a larger context."
            )
        return ids

    def _require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ArgumentError(
                f"{self._path} has no vocabulary, so it cannot read or write text. Use `logits` "
                "with token ids, or another file."
            )
        return self._tokenizer
