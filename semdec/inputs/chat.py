"""Conversations, as the main APIs and training tools write them. The last message is the answer to those before it."""

from dataclasses import dataclass
from typing import Any

from semdec.errors import SemdecError

_ASSISTANTS = {"assistant", "gpt", "chatgpt", "model", "bot", "function_call"}
_USERS = {"user", "human"}
_REASONING = "reasoning_content", "reasoning", "thinking", "thought"
_CALLS = "tool_calls", "tool_call", "tool_use", "function_call", "functionCall"
_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "[THINK]": "[/THINK]",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}


@dataclass(frozen=True)
class Turn:
    role: str
    text: str
    thinking: str = ""
    calls_tool: bool = False

    @property
    def is_assistant(self) -> bool:
        return self.role in _ASSISTANTS

    @property
    def is_user(self) -> bool:
        return self.role in _USERS


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


def read_turns(messages: Any, where: str) -> list[Turn]:
    turns: list[Turn] = []
    try:
        for turn in map(_turn, [messages] if isinstance(messages, dict) else messages or []):
            before = turns[-1] if turns else None
            if before and before.is_assistant and turn.is_assistant and not (before.text.strip() or before.calls_tool):
                turn = Turn(turn.role, turn.text, turn.thinking or turns.pop().thinking, turn.calls_tool)
            turns.append(turn)
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise SemdecError(
            f"{where} is not a conversation in text.",
            'Write it as [{"role": "user", "content": "…"}, {"role": "assistant", "content": "…"}].',
        ) from None
    return turns


def _turn(message: dict[str, Any]) -> Turn:
    """A table gives every message the keys of all, so one that is null is not there."""
    role = (message.get("role") or message["from"]).casefold()
    content = _first(message, "content", "value", "parts", "text") or []
    parts = [_part(part) for part in _listed(content)]
    calls = [part for part in parts if part.get("type") in _CALLS or _first(part, *_CALLS)]
    thoughts = [part for part in parts if _is_reasoning(part) or message.get("channel") == "analysis"]
    text = _text([part for part in parts if part not in calls and part not in thoughts])
    if role not in _ASSISTANTS:
        return Turn("tool" if any(part.get("type") == "tool_result" for part in parts) else role, text)
    tagged, text = _split_thinking(text)
    in_parts = _text([_first(part, "text", "thinking", "reasoning", "summary") or "" for part in thoughts])
    in_key = _text(_first(message, *_REASONING) or "")
    thinking = next((found for found in (tagged, in_parts, in_key) if found.strip()), "")
    calls_tool = bool(calls or _first(message, *_CALLS) not in (None, "[]")) or role == "function_call"
    return Turn(role, text, thinking, calls_tool)


def _part(part: Any) -> dict[str, Any]:
    """LLaMA-Factory keeps any part's content under `value`, an image's path too."""
    if isinstance(part, str):
        return {"text": part}
    has_value = part.get("type") in ("text", "reasoning") and part.get("text") is None and "value" in part
    return part | {"text": part["value"]} if has_value else part


def _first(values: dict[str, Any], *keys: str) -> Any:
    return next((values[key] for key in keys if values.get(key)), None)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_reasoning(part: dict[str, Any]) -> bool:
    return part.get("thought") is True or any(word in (part.get("type") or "") for word in _REASONING)


def _text(content: Any) -> str:
    if isinstance(content, dict):
        return _text(content["content"] if content.get("type") == "tool_result" else content["text"])
    if not isinstance(content, str | list):
        raise TypeError(content)
    return content if isinstance(content, str) else "\n".join(map(_text, content))


def _split_thinking(answer: str) -> tuple[str, str]:
    """Some chat templates put `<think>` in the prompt. A block that never closes leaves no solution."""
    opening = next((tag for tag in _TAGS if answer.lstrip().startswith(tag)), None)
    before, closed, after = answer.partition(_TAGS[opening or "<think>"])
    is_mentioned = "<think>" in before or (before.endswith(tuple(" `'\"(")) and not after.startswith("\n"))
    if not closed or (not opening and is_mentioned):
        return ("", "") if opening else ("", answer)
    if after.lstrip().startswith("<|begin_of_solution|>"):
        after = after.strip().removeprefix("<|begin_of_solution|>").removesuffix("<|end_of_solution|>")
    return before.lstrip().removeprefix(opening or ""), after
