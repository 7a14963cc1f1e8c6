"""Formatting and printing messages that contain users' text."""

from collections.abc import Sequence


def format_names(names: Sequence[str], max_count: int = 12) -> str:
    """Join the first `max_count` of `names` with commas, and count the rest."""
    rest = f" and {len(names) - max_count:,} more" if names[max_count:] else ""
    return ", ".join(names[:max_count]) + rest


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.6g}%"


def escape_control_characters(text: str) -> str:
    """Replace unprintable characters by escape sequences, so that no terminal interprets them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_message(verbose: int, message: object) -> None:
    if verbose:
        print(*map(escape_control_characters, str(message).split("\n")), sep="\n", flush=True)
