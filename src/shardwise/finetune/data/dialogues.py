"""A row of any dialogue format, as the messages and tools that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any, TypedDict

from shardwise.finetune.data.columns import Columns, plain_name

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "functioncall"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "functionresponse", "ipython"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


class Dialogue(TypedDict):
    messages: list[Message]
    """An assistant's message with a `weight` of 0 is context, and is not learnt."""
    tools: list[dict[str, Any]] | None


class BadRow(Exception):
    """Says what is wrong, for the reader to say where."""


def is_missing(value: Any) -> bool:
    return value is None or value != value or value in ("", [])  # pandas writes a missing value as NaN


def is_learnt(messages: list[Message], index: int) -> bool:
    """A greeting that opens the dialogue answers nothing."""
    message = messages[index]
    says_something = bool(message["content"].strip() or message.get("tool_calls"))
    return index > 0 and message["role"] == "assistant" and message.get("weight") != 0 and says_something


def read_dialogue(row: Mapping[str, Any], columns: Columns) -> Dialogue:
    cells = {plain_name(name): value for name, value in row.items() if not is_missing(value)}
    first, *others = (cells[plain_name(name)] for name in columns.texts)
    if columns.dialogue == "alpaca":
        parts = [first, cells.get("input", cells.get("context"))]
        question = "\n\n".join(text for part in parts if (text := _text(part, "the instruction")).strip())
        messages = [*_history(cells), _said("user", question), _said("assistant", others[0])]
    elif columns.dialogue == "prompt-completion":
        answer = others[0]
        if isinstance(answer, str) and not answer.startswith("  "):  # one space joins it to the prompt; more indent it
            answer = answer.removeprefix(" ")
        messages = [*_history(cells), *_turns_or_text(first, "user"), *_turns_or_text(answer, "assistant")]
        for message in messages[: -len(_turns_or_text(answer, "assistant"))]:
            if message["role"] == "assistant":
                message["weight"] = 0
    else:
        messages = _turns(first, repr(columns.texts[0]))
    if (system := _text(cells.get("system"), "'system'")).strip() and messages[0]["role"] != "system":
        messages.insert(0, _said("system", system))
    return {"messages": messages, "tools": _objects(cells.get("tools", []), "'tools'") or None}


def _said(role: str, content: Any) -> Message:
    return {"role": role, "content": _text(content, f"the {role}'s text")}


def _history(cells: Mapping[str, Any]) -> list[Message]:
    pairs = _parsed(cells.get("history", []), "'history'")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("'history' must be a list of [question, answer] pairs")
    return [message for question, answer in pairs for message in (_said("user", question), _said("assistant", answer))]


def _turns_or_text(value: Any, role: str) -> list[Message]:
    is_in_a_cell = isinstance(value, str) and value.startswith(('[{"role"', '[{"content"', "[{'role'", "[{'content'"))
    return _turns(value, f"the {role}'s column") if is_in_a_cell or isinstance(value, list) else [_said(role, value)]


def _turns(value: Any, what: str) -> list[Message]:
    if not (turns := _objects(value, what)):
        raise BadRow(f"{what} holds no turns")
    return [_turn(turn, f"turn {number}") for number, turn in enumerate(turns, 1)]


def _turn(turn: Mapping[str, Any], what: str) -> Message:
    """Keys that only a template knows, such as `reasoning_content`, are kept."""
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = message.pop("role", None) or message.pop("from", None)
    if speaker is None:
        raise BadRow(f"{what} has neither 'role' nor 'from'")
    if (role := _ROLES.get(plain_name(str(speaker)))) is None:
        raise BadRow(f"{what} has the role {str(speaker)[:40]!r}, which is not system, user, assistant or tool")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if "content" not in message and "value" not in message and not calls:
        raise BadRow(f"{what} has neither 'content' nor 'value'")
    content = _text(message.pop("content", None) or message.pop("value", turn.get("content")), what)
    if plain_name(speaker) == "functioncall":
        calls, content = content, ""
    if calls:
        calls = _parsed(calls, f"the tool call of {what}")
        listed = _objects(calls if isinstance(calls, list) else [calls], f"the tool calls of {what}")
        message["tool_calls"] = [_tool_call(call, what) for call in listed]
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"{what} has the weight {message['weight']!r}, which is neither 0 nor 1")
    return {"role": role, "content": content, **message}


def _tool_call(call: dict[str, Any], what: str) -> dict[str, Any]:
    """Templates take the arguments as an object, where many files have them as JSON text."""
    call = call if "function" in call else {"function": call}
    function = call["function"]
    if not isinstance(function, dict) or "name" not in function:
        raise BadRow(f"a tool call of {what} has no 'name'")
    arguments = _parsed(function.get("arguments") or {}, f"'arguments' in {what}")
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def _text(value: Any, what: str) -> str:
    if isinstance(value, list):
        return "".join(_part(part, what) for part in value)
    if not isinstance(value, str | int | float | None):
        raise BadRow(f"{what} must be text or a list of text parts, not a {type(value).__name__}")
    return "" if is_missing(value) else str(value)


def _part(part: Any, what: str) -> str:
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise BadRow(f'{what} has a part of type {kind!r}; only parts like {{"type": "text", "text": "..."}} are read')
    return str(part["text"])


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = _parsed(value, what)
    items: list[Any] = [_parsed(item, f"an item of {what}") for item in value] if isinstance(value, list) else [None]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{what} must be a list of objects")
    return items


def _parsed(value: Any, what: str) -> Any:
    """A table holds lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRow(f"{what} is text that is not JSON: {value[:40]!r}") from None
