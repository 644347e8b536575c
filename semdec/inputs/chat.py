"""This module parses conversations in the message formats of the common chat APIs and training tools."""

from dataclasses import dataclass, replace
from typing import Any

from semdec.errors import SemdecError

_ASSISTANT_SPEAKERS = {"assistant", "gpt", "chatgpt", "model", "bot", "function_call"}
_USER_SPEAKERS = {"user", "human"}
_THINKING_KEYS = "reasoning_content", "reasoning", "thinking", "thought"
_TOOL_CALL_KEYS = "tool_calls", "tool_call", "tool_use", "function_call", "functionCall"
_THINKING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "[THINK]": "[/THINK]",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}


@dataclass(frozen=True)
class Turn:
    """A `Turn` is one message of a conversation, with its thinking and any tool calls removed from its text."""

    speaker: str
    """The message's "role" or "from", case-folded."""
    text: str
    thinking: str = ""
    calls_tool: bool = False

    @property
    def is_assistant(self) -> bool:
        return self.speaker in _ASSISTANT_SPEAKERS

    @property
    def is_user(self) -> bool:
        return self.speaker in _USER_SPEAKERS


def is_conversation(value: Any) -> bool:
    """Return whether a value is a message, or a list that starts with a message."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first)


def read_turns(messages: Any, location: str) -> list[Turn]:
    """Parse a list of messages, or a single message, into turns.

    An assistant message with only thinking gives that thinking to the next assistant message, if that has none.
    """
    turns: list[Turn] = []
    try:
        if isinstance(messages, dict):
            messages = [messages]
        for message in messages or []:
            turn = _parse_message(message)
            if turn.is_assistant and not turn.thinking and turns and _has_only_thinking(turns[-1]):
                turn = replace(turn, thinking=turns.pop().thinking)
            turns.append(turn)
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise SemdecError(
            f"{location} is not a conversation in text.",
            'Write it as [{"role": "user", "content": "…"}, {"role": "assistant", "content": "…"}].',
        ) from None
    return turns


def _has_only_thinking(turn: Turn) -> bool:
    return turn.is_assistant and not turn.text.strip() and not turn.calls_tool


def _parse_message(message: dict[str, Any]) -> Turn:
    """Convert a message to a turn.

    A key whose value is null counts as absent, because Arrow gives every message the keys of all messages.
    """
    speaker = (message.get("role") or message["from"]).casefold()
    content = _first_nonempty(message, "content", "value", "parts", "text") or []
    if not isinstance(content, list):
        content = [content]
    parts = [_normalize_part(part) for part in content]
    tool_call_parts = [part for part in parts if _is_tool_call(part)]
    thinking_parts = [part for part in parts if _is_thinking(part) or message.get("channel") == "analysis"]
    text = _extract_text([part for part in parts if part not in tool_call_parts and part not in thinking_parts])
    if speaker not in _ASSISTANT_SPEAKERS:
        is_tool_result = any(part.get("type") == "tool_result" for part in parts)
        return Turn("tool" if is_tool_result else speaker, text)

    from_tags, text = _split_thinking(text)
    from_parts = _extract_text(
        [_first_nonempty(part, "text", "thinking", "reasoning", "summary") or "" for part in thinking_parts]
    )
    from_key = _extract_text(_first_nonempty(message, *_THINKING_KEYS) or "")
    thinking = next((candidate for candidate in (from_tags, from_parts, from_key) if candidate.strip()), "")
    has_tool_call_key = _first_nonempty(message, *_TOOL_CALL_KEYS) not in (None, "[]")
    calls_tool = bool(tool_call_parts) or has_tool_call_key or speaker == "function_call"
    return Turn(speaker, text, thinking, calls_tool)


def _normalize_part(part: Any) -> dict[str, Any]:
    """Return a part of a message's content as a dict that has any text under the key "text"."""
    if isinstance(part, str):
        return {"text": part}
    # LLaMA-Factory puts every part's content under "value", even an image's path, so the type must be checked.
    if part.get("type") in ("text", "reasoning") and part.get("text") is None and "value" in part:
        return part | {"text": part["value"]}
    return part


def _first_nonempty(values: dict[str, Any], *keys: str) -> Any:
    return next((values[key] for key in keys if values.get(key)), None)


def _is_tool_call(part: dict[str, Any]) -> bool:
    return part.get("type") in _TOOL_CALL_KEYS or _first_nonempty(part, *_TOOL_CALL_KEYS) is not None


def _is_thinking(part: dict[str, Any]) -> bool:
    part_type = part.get("type") or ""
    return part.get("thought") is True or any(key in part_type for key in _THINKING_KEYS)


def _extract_text(content: Any) -> str:
    """Return the text of a string, a part or a list of parts. Anything else raises `KeyError` or `TypeError`."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(map(_extract_text, content))
    if isinstance(content, dict):
        return _extract_text(content["content"] if content.get("type") == "tool_result" else content["text"])
    raise TypeError(content)


def _split_thinking(answer: str) -> tuple[str, str]:
    """Split an answer into the thinking between its tags and the solution that follows.

    If the opening tag is never closed, both are empty. `</think>` needs no opening tag, because some chat templates put
    `<think>` in the prompt.
    """
    opening_tag = next((tag for tag in _THINKING_TAGS if answer.lstrip().startswith(tag)), "")
    thinking, closing_tag, solution = answer.partition(_THINKING_TAGS[opening_tag or "<think>"])
    if not closing_tag:
        return ("", "") if opening_tag else ("", answer)
    if not opening_tag:
        # The answer may merely mention the tag, as in "it ends with `</think>`".
        is_inside_sentence = thinking.endswith((" ", "`", "'", '"', "(")) and not solution.startswith("\n")
        if is_inside_sentence or "<think>" in thinking:
            return "", answer
    if solution.lstrip().startswith("<|begin_of_solution|>"):
        solution = solution.strip().removeprefix("<|begin_of_solution|>").removesuffix("<|end_of_solution|>")
    return thinking.lstrip().removeprefix(opening_tag), solution
