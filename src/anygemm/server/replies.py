"""Answers as OpenAI's completions, whole or in chunks."""

import json
import secrets
import time
from typing import Any

from anygemm.llm import Model
from anygemm.llm.answers import Answer
from anygemm.llm.request import Logprob
from anygemm.server.fields import Generation

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice:
    """Keeps what an answer has gained until its client takes it, however slow that is."""

    def __init__(self, index: int, answer: Answer, model: Model, asked: Generation) -> None:
        self.index, self.answer, self._piece = index, answer, model.tokenizer.piece
        self._asked, self._most_calls = asked, 1 if asked.one_call else None
        self.finish_reason: str | None = None
        self.has_news = self._has_begun = False
        self._text = ""
        self._reasoning = self._calls = self._tokens = self._offset = 0  # how much has been taken

    def poll(self) -> None:
        if self.finish_reason:
            return
        answer = self.answer
        self._text += answer.poll() + answer.poll()  # an error is raised after the text before it
        self.finish_reason = answer.finish_reason
        if self._most_calls and answer.tool_calls and not self.finish_reason:
            self.finish_reason = "tool_calls"
            answer.close()
        has_aside = len(answer.reasoning) > self._reasoning or len(answer.tool_calls) > self._calls
        self.has_news = bool(self._text or self.finish_reason or has_aside)

    def take(self) -> Json:
        text, self._text, self.has_news = self._text, "", False
        choice: Json = {"index": self.index, "logprobs": None, "finish_reason": self.finish_reason}
        if (logprobs := self.answer.logprobs) is not None:
            new, self._tokens = logprobs[self._tokens :], len(logprobs)
            choice["logprobs"] = self._chat_logprobs(new) if self._asked.is_chat else self._old(new)
        if not self._asked.is_chat:
            return choice | {"text": text}
        return choice | {"delta" if self._asked.streams else "message": self._message(text)}

    def _message(self, text: str) -> Json:
        message: Json = {"content": text} if text or not self._has_begun else {}
        if not self._has_begun:
            message["role"], self._has_begun = "assistant", True
        if reasoning := self.answer.reasoning[self._reasoning :]:
            message["reasoning_content"] = reasoning
            self._reasoning += len(reasoning)
        for call in self.answer.tool_calls[self._calls : self._most_calls]:
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            index = {"index": self._calls} if self._asked.streams else {}
            listed = message.setdefault("tool_calls", [])
            listed.append({**index, "id": call.id, "type": "function", "function": function})
            message["content"], self._calls = text or None, self._calls + 1
        return message

    def _chat_logprobs(self, logprobs: list[Logprob]) -> Json:
        def entry(id: int, logprob: float) -> Json:
            own = {"token": self._token(id), "logprob": max(logprob, _LEAST_LOGPROB)}
            return own | {"bytes": list(self._piece(id))}

        content = [
            entry(id, logprob) | {"top_logprobs": [entry(*it) for it in top.items()]}
            for id, logprob, top in logprobs
        ]
        return {"content": content, "refusal": None}

    def _old(self, logprobs: list[Logprob]) -> Json:
        """The form of /v1/completions. Of tokens that read alike, the likeliest is listed."""
        tokens, offsets = [self._token(it.id) for it in logprobs], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token)
        tops = (reversed(it.top.items()) for it in logprobs)
        return {
            "tokens": tokens,
            "token_logprobs": [max(it.logprob, _LEAST_LOGPROB) for it in logprobs],
            "top_logprobs": [{self._token(id): it for id, it in top} for top in tops],
            "text_offset": offsets,
        }

    def _token(self, id: int) -> str:
        return self._piece(id).decode(errors="replace")


class Reply:
    def __init__(self, name: str, model: Model, asked: Generation, speculate: str) -> None:
        """It renders and tokenises the prompts, which may take a while."""
        self.asked, self.choices = asked, list[Choice]()
        for index, prompt in enumerate(asked.prompts):
            seed = None if asked.seed is None else asked.seed + index
            answer = model.generate(prompt, seed=seed, speculate=speculate, **asked.options)
            self.choices.append(Choice(index, answer, model, asked))
        chat = "chat.completion.chunk" if asked.streams else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if asked.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat if asked.is_chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }

    @property
    def is_finished(self) -> bool:
        return all(it.finish_reason for it in self.choices)

    def whole(self) -> Json:
        return self._head | {"choices": [it.take() for it in self.choices], "usage": self._usage()}

    def chunks(self) -> list[Json]:
        """What has come since the last call."""
        head = self._head | {"usage": None} if self.asked.streams_usage else self._head
        chunks = [head | {"choices": [it.take()]} for it in self.choices if it.has_news]
        if self.asked.streams_usage and self.is_finished:
            chunks.append(head | {"choices": [], "usage": self._usage()})
        return chunks

    def _usage(self) -> Json:
        usages = [it.answer.usage for it in self.choices]
        prompts = usages[:: self.asked.n]
        prompt = sum(it.prompt_tokens for it in prompts)
        completion = sum(it.completion_tokens for it in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(it.cached_tokens for it in prompts)},
        }
