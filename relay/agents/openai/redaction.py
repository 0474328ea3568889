"""Keeps the worker's credentials out of frames and logs, where a server repeats them. No I/O."""

import re
from collections.abc import Iterable

_MASK = "[redacted]"
_WORD = re.compile(r"[\w.*~+/=%-]+")
_PIECE_CHARS = 8
_REAL_KEY_CHARS = 12
"""A shorter key is a stand-in such as `ollama`, which an answer may well have as a word."""


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = set(filter(None, secrets))
        self._keys = [each for each in self._secrets if len(each) >= _REAL_KEY_CHARS]
        pieces = {piece for each in self._secrets for piece in _pieces_of(each)}
        # A stand-in such as `sk-no-key-required` must not cost an error its plain words.
        self._pieces = {piece for piece in pieces if not (piece.isalpha() and piece.islower())}

    def error(self, text: str) -> str:
        """Errors often quote a key cut short, or with stars in its middle. Such a word is masked whole."""
        return _WORD.sub(lambda word: _MASK if self._is_secret(word[0]) else word[0], self.answer(text))

    def answer(self, text: str) -> str:
        for key in self._keys:
            text = text.replace(key, _MASK)
        return text

    def split(self, text: str) -> tuple[str, str]:
        """A streamed text as what can be shown now, and an end that the next chunk may complete to a key."""
        text = self.answer(text)
        cut = len(text)
        for key in self._keys:
            place = text.find(key[0], max(0, len(text) - len(key)))
            while place >= 0 and not key.startswith(text[place:]):
                place = text.find(key[0], place + 1)
            cut = cut if place < 0 else min(cut, place)
        return text[:cut], text[cut:]

    def _is_secret(self, word: str) -> bool:
        if word.rstrip(".") in self._secrets or ("***" in word and word.strip("*")):
            return True
        return not self._pieces.isdisjoint(_pieces_of(word))


def _pieces_of(text: str) -> Iterable[str]:
    return (text[start : start + _PIECE_CHARS] for start in range(len(text) - _PIECE_CHARS + 1))
