"""Text from agents and users, made safe for a terminal."""

import re

# Controls but tab and line feed, the marks that reorder text, and halves of a character.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With everything that a terminal would act on spelled as a JSON escape."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
