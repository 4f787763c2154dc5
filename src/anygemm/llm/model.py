"""A language model as users hold it."""

import os
import secrets
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygemm.core.errors import ArgumentError, SizeError
from anygemm.gguf_file import open_gguf
from anygemm.gguf_file.file import identity_of
from anygemm.llm import hub
from anygemm.llm.answers import Answer, stop_strings, whole_texts
from anygemm.llm.network import Logits, Network, token_ids
from anygemm.llm.outline import read_outline, require_family
from anygemm.llm.request import Drafter, Request
from anygemm.llm.sampling import Sampling, check_count
from anygemm.llm.scheduler import Scheduler
from anygemm.llm.speculation import ModelDrafter, NgramDrafter, PassCost
from anygemm.llm.text.chat import Chat, Turn
from anygemm.llm.text.grammar import Grammars
from anygemm.llm.text.messages import Messages, ToolChoice, Tools, checked_messages
from anygemm.llm.text.parser import Parser
from anygemm.llm.text.tokenizer import Tokenizer
from anygemm.llm.text.vocabulary import Vocabulary, has_vocabulary
from anygemm.runtime.device import Device
from anygemm.runtime.recipes import Recipe, Reopens

Prompt = str | Messages | Sequence[int] | NDArray[np.integer]
Speculate = str | os.PathLike[str]

_MOST_PADDING = 128  # tokens, by which the vocabularies of one family differ


class Model(Reopens):
    """A GGUF model on a device. `path` is a file, any shard of one, or `hf:owner/repo:Q4_K_M`.

    `context` is the most tokens that one sequence may hold. `precision` is that of the products;
    by default, activations are int8 where that is faster. A `kv_cache` in "q8_0" takes about half
    the memory. Threads may share a model.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: Device | str | None = None,
        *,
        context: int | None = None,
        progress: bool = True,
        precision: str | None = None,
        kv_cache: str = "f16",
    ) -> None:
        on_hub = str(path) if hub.is_remote(path) else None
        path = hub.local_path(path, partial(_check_ahead, context=context))
        self._tokenizer: Tokenizer | None = None
        self._chat: Chat | None = None
        with open_gguf(path) as file:
            family = require_family(file.metadata).architecture  # or its tokeniser would be blamed
            self._is_embedder = family == "bert" or f"{family}.pooling_type" in file.metadata
            # Text comes next, so that a refusal costs no upload.
            if has_vocabulary(file.metadata):
                self._tokenizer = Tokenizer(Vocabulary(file.metadata))
                source = file.metadata.get("tokenizer.chat_template")
                if source and isinstance(source, str):
                    for_tools = file.metadata.get("tokenizer.chat_template.tool_use")
                    self._chat = Chat(source, for_tools, self._tokenizer)
            network = Network(file, device, context, progress, precision, kv_cache)
            absolute, self._fingerprint = identity_of(file)
            self._source = on_hub or absolute
        self._path, self._context, self._device = os.fsdecode(path), network.context, network.device
        self._scheduler = Scheduler(network)
        self._formats: dict[str, Any] = {"precision": precision, "kv_cache": kv_cache}
        self._grammars: Grammars | None = None
        self._drafts: dict[str, Model] = {}  # by their paths
        self._loading = threading.Lock()

    @property
    def context(self) -> int:
        return self._context

    @property
    def device(self) -> Device:
        return self._device

    @property
    def chat_template(self) -> str | None:
        """The file's Jinja template. Without one, the model takes no messages."""
        return self._chat.source if self._chat else None

    @property
    def scheduler(self) -> Scheduler:
        """For a server, which steps it on a thread of its own."""
        return self._scheduler

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ArgumentError(
                f"{self._path} has no vocabulary, so it cannot read or write text. Use `logits` "
                "with token ids, or another file."
            )
        return self._tokenizer

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` would run, or `embed` in an embedding model."""
        return (self.tokenizer.encode if self._is_embedder else self.tokenizer.prompt_ids)(text)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(ids)

    def logits(self, ids: ArrayLike) -> Logits:
        """float32 [len(ids), vocabulary]; row i scores the token that follows `ids[: i + 1]`."""
        return self._scheduler.logits(ids)

    def embed(self, texts: Sequence[str | ArrayLike]) -> NDArray[np.float32]:
        """float32 [len(texts), width]: unit vectors, pooled as the file says. A text may be ids."""
        if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Collection):
            raise ArgumentError(f"embed takes a list of texts, and got {texts!r:.60}.")
        ids = [self.tokenizer.encode(it) if isinstance(it, str) else it for it in texts]
        return self._scheduler.network.embed(ids)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        min_p: float = Sampling.min_p,
        repeat_penalty: float = Sampling.repeat_penalty,
        presence_penalty: float = Sampling.presence_penalty,
        frequency_penalty: float = Sampling.frequency_penalty,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        json_schema: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice = "auto",
        template_args: Mapping[str, Any] | None = None,
        speculate: Speculate = "auto",
    ) -> Answer:
        """Streams the continuation of a str or of ids, or the answer to a list of messages.

        Arguments are checked at once; the device works only as the text is read.
        """
        network, tokenizer = self._scheduler.network, self.tokenizer
        network.model.require_logits()
        penalties = repeat_penalty, presence_penalty, frequency_penalty
        sampling = Sampling(temperature, top_k, top_p, min_p, *penalties, logit_bias, logprobs)
        vocabulary, stop = tokenizer.vocabulary, stop_strings(stop)
        sampling.check_ids(min(len(vocabulary.tokens), network.vocabulary))
        if stop and json_schema is not None:
            raise ArgumentError("A stop string could cut JSON short. Give stop or json_schema.")
        key = secrets.randbits(64) if seed is None else _key(check_count("seed", seed, 0))
        turn = self._turn(prompt, tools, tool_choice, template_args, json_schema is not None)
        ids = self._within_context(turn.ids)
        # The last token is never fed back, so it needs no place in the context.
        room = self._context + 1 - len(ids)
        wanted = room + 1 if max_tokens is None else check_count("max_tokens", max_tokens, 0)
        request = Request(ids, sampling, key, len(ids) + min(wanted, room), vocabulary.stops)
        if json_schema is not None:
            request.constraint = self._require_grammars().of_schema(json_schema)
        elif turn.grammar:
            request.constraint = self._require_grammars().of_grammar(turn.grammar)
        request.drafter = self._drafter(speculate)
        return Answer(
            request,
            self._scheduler,
            vocabulary,
            turn.parser,
            stop,
            # SentencePiece starts a text with a space, which is no part of a message.
            drops_space=vocabulary.adds_space and turn.opens_message,
            context=self._context if wanted > room else None,
        )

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
        **options: Any,
    ) -> list[str]:
        """The whole answer to each prompt. Prompt i is sampled with `seed + i`.

        Up to `parallel` prompts run at once. The other options are those of `generate`.
        """
        if (
            isinstance(prompts, str)
            or not isinstance(prompts, Sequence)
            or any(isinstance(prompt, Mapping | int) for prompt in prompts)
        ):
            raise ArgumentError(
                "generate_batch takes a list of prompts, each a str or a list of messages or ids, "
                f"and got {prompts!r:.60}. For one prompt, use `generate`."
            )
        parallel = check_count("parallel", parallel, 1)
        first = None if seed is None else check_count("seed", seed, 0)
        options |= {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        answers = []
        for index, prompt in enumerate(prompts):
            own = None if first is None else first + index
            try:
                answers.append(self.generate(prompt, max_tokens=max_tokens, seed=own, **options))
            except (ArgumentError, SizeError) as error:
                raise type(error)(str(error).replace("The prompt", f"Prompt {index}", 1)) from None
        return whole_texts(answers, self._scheduler, parallel)

    def prepare(self, parallel: int = 1, *, speculate: Speculate = "auto") -> None:
        """Compile and record now whatever so many answers at once can need.

        The KV cache takes its full size. From then on, more answers than that wait their turn.
        """
        parallel = check_count("parallel", parallel, 1)
        self._drafter(speculate)
        for draft in self._drafts.values():
            draft.prepare(parallel)
        self._scheduler.prepare(parallel)

    def close(self) -> None:
        """Frees the weights and the KV cache. The device stays open."""
        self._scheduler.close()
        for draft in self._drafts.values():
            draft.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe(self) -> str:
        return f"{self._path!r} on {self._device.id}, context {self._context}"

    def _recipe(self) -> Recipe:
        make = partial(Model, self._source, context=self._context, progress=False, **self._formats)
        return Recipe(make, self._source, self._fingerprint)

    def _drafter(self, speculate: Speculate) -> Drafter | None:
        if not isinstance(speculate, str | os.PathLike):
            raise ArgumentError(
                f'speculate is "auto", "off" or the path of a draft model, not {speculate!r:.60}.'
            )
        network = self._scheduler.network
        if speculate in ("auto", "off"):
            return NgramDrafter(PassCost.on(network.caps)) if speculate == "auto" else None
        with self._loading:
            if (path := os.fsdecode(speculate)) not in self._drafts:
                self._drafts[path] = self._load_draft(path)
        draft = self._drafts[path].scheduler
        return ModelDrafter(network, draft)

    def _load_draft(self, path: str) -> "Model":
        path = os.fsdecode(hub.local_path(path, _check_ahead))
        with open_gguf(path) as file:
            tokens = file.metadata.get("tokenizer.ggml.tokens", [])
            trained = file.metadata.get(
                f"{file.metadata.get('general.architecture')}.context_length"
            )
        own = self.tokenizer.vocabulary.tokens
        if abs(len(tokens) - len(own)) > _MOST_PADDING or tokens[: len(own)] != own[: len(tokens)]:
            raise ArgumentError(
                f"{path} cannot draft for {self._path}, since their vocabularies differ. Use a "
                "smaller model of the same family."
            )
        context = min(self._context, trained) if isinstance(trained, int) else self._context
        return Model(path, self._device, context=context, **self._formats)

    def _require_grammars(self) -> Grammars:
        with self._loading:
            self._grammars = self._grammars or Grammars(self.tokenizer)
        return self._grammars

    def _turn(
        self, prompt: Any, tools: object, choice: object, template_args: object, is_json: bool
    ) -> Turn:
        if isinstance(prompt, str) or _is_ids(prompt):
            if tools or template_args or choice not in ("auto", "none"):
                raise ArgumentError(
                    "tools, tool_choice and template_args need the chat template. Give messages."
                )
            if isinstance(prompt, str):
                return Turn(self.tokenizer.prompt_ids(prompt), Parser())
            return Turn(token_ids(prompt, self._scheduler.network.vocabulary).tolist(), Parser())
        if self._chat is None:
            checked_messages(prompt)
            raise ArgumentError(
                f"{self._path} has no chat template, so it cannot take messages. Give it "
                "plain text to continue, or use the instruction-tuned model."
            )
        return self._chat.turn(prompt, tools, choice, template_args, is_json)

    def _within_context(self, ids: list[int]) -> list[int]:
        if not ids:
            raise ArgumentError(
                "The prompt is empty, and this model adds no BOS. Give it some text."
            )
        if len(ids) > self._context:
            raise SizeError(
                f"The prompt has {len(ids):,} tokens, and the context holds {self._context:,}. "
                "Shorten it, or load the model with a larger context."
            )
        return ids


def _check_ahead(header: hub.Header, context: int | None = None) -> None:
    read_outline(header, context)
    if has_vocabulary(header.metadata):
        Tokenizer(Vocabulary(header.metadata))


def _is_ids(prompt: object) -> bool:
    if isinstance(prompt, Sequence) and not isinstance(prompt, bytes) and prompt:
        return isinstance(prompt[0], int | np.integer)
    return isinstance(prompt, np.ndarray)


def _key(seed: int) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
