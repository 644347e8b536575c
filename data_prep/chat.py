"""A conversation as a row: its last message is the answer, and everything before that is the problem."""

import json
from typing import Any

from semdec.errors import SemdecError


def chat_row(messages: Any, where: str) -> dict[str, str]:
    """The problem, thinking and solution. A conversation that does not end with the assistant has no solution."""
    try:
        messages = json.loads(messages) if isinstance(messages, str) and messages.strip() else messages or []
        turns = [(message["role"].casefold(), _text(message.get("content"))) for message in messages]
        if not turns or turns[-1][0] != "assistant":
            return {}
        thinking, solution = _split_thinking(turns[-1][1])
        earlier = (_split_thinking(text)[1] if role == "assistant" else text for role, text in turns[:-1])
        problem = "\n\n".join(text.strip() for text in earlier if text.strip())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise SemdecError(
            f"{where} is not a conversation in text.",
            'Write it as [{"role": "user", "content": "…"}, {"role": "assistant", "content": "…"}].',
        ) from None
    return {"problem": problem, "thinking": thinking or messages[-1].get("reasoning_content"), "solution": solution}


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content or [])


def _split_thinking(answer: str) -> tuple[str, str]:
    """Some chat templates put the opening tag in the prompt. A block that never closes leaves no solution."""
    before, closed, after = answer.partition("</think>")
    if closed:
        return before.replace("<think>", "", 1), after
    return ("", "") if answer.lstrip().startswith("<think>") else ("", answer)
