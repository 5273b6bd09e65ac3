"""Write a dialogue with the model's chat template, and find the answers in the text.

An answer is what the template adds to the prompt that asks for it, so no `{% generation %}` marks are needed.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from shardwise.errors import ConfigError
from shardwise.finetune.data.dialogues import BadRow, Dialogue, Message, is_learnt
from shardwise.finetune.libraries import failing_as

_MARK = "7c1f0e5b9a"
"""Added to a message, to find where the template puts it."""
_ANSWERS_BETWEEN_COUNTS = 16
_QUESTION: Message = {"role": "user", "content": "Why?"}


@dataclass(frozen=True)
class Transcript:
    text: str
    answers: list[tuple[int, int]]
    """Where each starts and ends in the text."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, stop_ids: Iterable[int]) -> None:
        """`stop_ids` are the tokens at which the model's generation ends."""
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template)
        self._roles_written: set[str] = set()
        with failing_as("the chat template cannot write a question and its answer"):
            text = self._render([_QUESTION, {"role": "assistant", "content": _MARK}], None)
        if _MARK not in text:
            raise ConfigError("the chat template leaves out the assistant's text; give another with --chat-template")
        closing = tokenizer.encode(text.rpartition(_MARK)[2].strip(), add_special_tokens=False)
        self.stop_ids = list(dict.fromkeys(stop_ids))
        """With the special token that closes an answer, if the model would not stop there."""
        if closing and closing[0] in tokenizer.added_tokens_decoder and set(closing).isdisjoint(self.stop_ids):
            self.stop_ids.append(closing[0])
        self._stops: list[str] = [token for token in tokenizer.convert_ids_to_tokens(self.stop_ids) if token]
        if not self._stops:
            raise ConfigError("neither the chat template nor the tokenizer has a token to end an answer with")
        self._stop = re.compile(rf"(?:{'|'.join(map(re.escape, self._stops))})\s*")

    def transcripts(self, dialogue: Dialogue, max_length: int) -> list[Transcript]:
        """One, unless the template rewrites earlier turns: each answer must follow the text that would prompt it."""
        messages, tools = dialogue["messages"], dialogue["tools"]
        learnt = [index for index in range(len(messages)) if is_learnt(messages, index)]
        self._check_nothing_is_left_out(dialogue, learnt)
        transcripts: list[Transcript] = []
        for number, index in enumerate(learnt, 1):
            text, start = self._up_to_the_answer(messages[: index + 1], tools)
            earlier = transcripts.pop().answers if transcripts and text.startswith(transcripts[-1].text) else []
            transcripts.append(Transcript(text, [*earlier, (start, len(text))]))
            # Each answer costs a pass over all before it, and those beyond the limit would only be cut off.
            if (
                number % _ANSWERS_BETWEEN_COUNTS == 0
                and len(self._tokenizer.tokenize(text, verbose=False)) > max_length
            ):
                break
        return transcripts

    def _up_to_the_answer(self, messages: list[Message], tools: Any) -> tuple[str, int]:
        """The text that ends with the last message, and where in it the model takes over."""
        prompt, text = self._render(messages[:-1], tools, prompting=True), self._render(messages, tools)
        if not text.startswith(prompt):  # such as a system prompt that moves to whichever question is last
            asking = self._after_turn(-1, messages[:-1], tools, prompting=True)
            text = prompt.removesuffix(asking) + self._after_turn(-2, messages, tools)
        start = len(prompt) if text.startswith(prompt) else _shared_length(prompt, text)
        if not (stop := self._stop.search(text, start)):
            return text + self._end_of_turn(messages, tools), start
        # What follows the stop is never generated, unless the answer only quotes the token.
        return text if self._stop.search(str(messages[-1])) else text[: stop.end()], start

    def _after_turn(self, index: int, messages: list[Message], tools: Any, *, prompting: bool = False) -> str:
        _, found, rest = self._render(_marked(messages, index), tools, prompting=prompting).rpartition(_MARK)
        if not found:
            raise BadRow(f"the chat template leaves out what the {messages[index]['role']} says before an answer")
        return rest

    def _end_of_turn(self, messages: list[Message], tools: Any) -> str:
        """Some templates end an answer only by opening the next turn. Others leave the model no way to stop."""
        reply = _QUESTION | ({"role": "tool"} if messages[-1].get("tool_calls") else {})
        ending = self._after_turn(-1, messages, tools)
        following = self._after_turn(-2, [*messages, reply], tools).removeprefix(ending)
        return next((stop for stop in self._stops if following.startswith(stop)), self._stops[0])

    def _check_nothing_is_left_out(self, dialogue: Dialogue, learnt: list[int]) -> None:
        """Templates pass over what they do not know in silence."""
        messages, tools = dialogue["messages"], dialogue["tools"]
        calls = any("tool_calls" in message for message in messages)
        for key, is_used in (("tool_calls", calls), ("tools", tools)):
            if is_used and key not in self.source:
                raise BadRow(f"the chat template has no place for {key!r}; give one that has with --chat-template")
        for index, message in enumerate(messages[: learnt[-1]]):
            if (role := message["role"]) != "assistant" and role not in self._roles_written:
                asking = messages[: next(answer for answer in learnt if answer > index)]
                if _MARK not in self._render(_marked(asking, index), tools, prompting=True):
                    raise BadRow(f"the chat template leaves out {role} turns; give another with --chat-template")
                self._roles_written.add(role)

    def _render(self, messages: list[Message], tools: Any, *, prompting: bool = False) -> str:
        try:
            options = {"tools": tools, "add_generation_prompt": prompting, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"the chat template says: {error}") from None


def _shared_length(first: str, second: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _marked(messages: list[Message], index: int) -> list[Message]:
    marked = list(messages)
    marked[index] = messages[index] | {"content": messages[index]["content"] + _MARK}
    return marked
