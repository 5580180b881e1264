"""A reasoning model thinks between two marks before it answers."""

OPENING, CLOSING = "<think>", "</think>"
ANSWER_MARKS = ("<answer>", "</answer>", "<|begin_of_box|>", "<|end_of_box|>")
"""GLM writes these around its answer."""


def answer_in(text: str) -> str:
    """Returns what follows the thought, in text that still holds one. A thought that is cut off has none."""
    _, closed, answer = text.rpartition(CLOSING)
    if not closed:
        return "" if text.lstrip().startswith(OPENING) else text
    for mark in ANSWER_MARKS:
        answer = answer.replace(mark, "")
    return answer.strip()


def with_thought_closed(prompt: str) -> str:
    """Returns a prompt after which the answer comes at once, as with Qwen's `enable_thinking=False`."""
    return f"{prompt.rstrip()}\n\n{CLOSING}\n\n" if prompt.rstrip().endswith(OPENING) else prompt
