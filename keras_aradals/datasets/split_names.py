"""Recognising the training, validation and test splits by name."""

import re

SPLIT_NAMES = ("train", "validation", "test")
_SYNONYMS = {
    "train": "train|training|trn",
    "validation": "val|valid|validate|validation|dev|development",
    "test": "test|testing|tst",
}


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a name such as `training_set`, `TestData` or `val2017`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def parse_split_name(name: str) -> str | None:
    """Return the entry of `SPLIT_NAMES` that `name` mentions, if it mentions exactly one."""
    matches = {
        split_name
        for split_name, synonyms in _SYNONYMS.items()
        for word in split_words(name)
        if re.fullmatch(f"({synonyms})(set|data|images)?", word)
    }
    return matches.pop() if len(matches) == 1 else None
