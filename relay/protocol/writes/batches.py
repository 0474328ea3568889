"""A request body or a file of frames.

It is a sequence of JSON values, each of which starts on a new line and is a frame or an array of frames. That
one rule covers a single frame, an array, JSON Lines and the output of `jq`, so no format has to be guessed.
"""

import io
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from relay.protocol import frames, jsontext
from relay.protocol.errors import RelayError
from relay.protocol.frames import Limits
from relay.protocol.turns import MarkedFrame

# A bracket, a string, or a comma: all it takes to find where an array's items end.
_TOKEN = re.compile(rb'[\[\]{},]|"(?:[^"\\\n]++|\\.)*+"?')


def parse_body(body: bytes, limits: Limits, max_frames: int) -> list[MarkedFrame]:
    """Every frame of a request body, or an error that names the line."""
    if body[:1] == b"{" and b"\n" not in (line := body.rstrip()) and max_frames:
        try:  # Most bodies are one frame on one line.
            return [frames.parse(line, limits)]
        except RelayError:
            pass  # The error below names the line.
    batch: list[MarkedFrame] = []
    for frame in parse_lines(io.BytesIO(body), limits):
        if len(batch) == max_frames:
            raise RelayError("too_large", f"the body has more than {max_frames} frames (--max-batch-frames)")
        batch.append(frame)
    return batch


def parse_lines(lines: Iterable[bytes], limits: Limits) -> Iterator[MarkedFrame]:
    """Each value's frames, as soon as its last line has arrived. A long line may come in pieces."""
    source, number = iter(lines), 1
    for text in source:
        if not text.isspace():
            text = jsontext.without_bom(text)
            if text.lstrip().startswith(b"["):
                text = _read_value(text, source, math.inf)
                yield from _array(text, number, limits)
            elif stripped := text.strip():
                try:
                    frame = frames.parse(stripped, limits)
                except RelayError:  # The frame is bad, or it continues on the next line.
                    text = _read_value(text, source, limits.frame_bytes)
                    frame = _frame(text.strip(), number, limits)
                yield frame
        number += text.count(b"\n")


def _read_value(start: bytes, source: Iterator[bytes], max_bytes: float) -> bytes:
    """The lines from `start` until its brackets are closed.

    It also stops where the text can no longer become JSON, so that a line that was cut short is refused
    without waiting for the end of a pipe.
    """
    value, line_start, depth, previous = bytearray(), 0, 0, b"["
    for piece in chain([start], source):
        value += piece
        if len(value) > max_bytes:
            break
        if not piece.endswith(b"\n"):
            continue
        line, line_start = bytes(value[line_start:]).strip(), len(value)
        if line:
            depth += jsontext.unclosed_brackets(line)
            # A line break can only stand between two tokens, and of any two, one is punctuation.
            if depth <= 0 or not (previous[-1] in b"{[,:" or line[0] in b"}],:"):
                break
            previous = line
    return bytes(value)


def _frame(text: bytes, line: int, limits: Limits) -> MarkedFrame:
    """An error names the line on which the frame starts."""
    try:
        return frames.parse(text, limits)
    except RelayError as error:
        hint = "; lines must end in LF or CRLF, not CR" if b"}\r{" in text else ""
        raise RelayError(error.code, f"line {line}: {error}{hint}") from None


def _array(text: bytes, line: int, limits: Limits) -> Iterator[MarkedFrame]:
    """Items one at a time, so that those before a bad one count and a huge array is refused early."""
    depth = start = counted = 0
    empty = True
    for token in _TOKEN.finditer(text):
        symbol = text[token.start()]
        if symbol in b"[{":
            depth += 1
            if depth == 1:
                start = token.end()
            elif depth > limits.depth + 1:
                break
        elif depth == 1 and symbol in b",]":
            item = text[start : token.start()].lstrip()
            begin = token.start() - len(item)
            line, counted = line + text.count(b"\n", counted, begin), begin
            if item:
                yield _frame(item.rstrip(), line, limits)
            elif not empty or symbol == ord(","):
                raise RelayError("invalid_frame", f"line {line}: not JSON: a comma too many in the array")
            start, empty = token.end(), False
            if symbol == ord("]"):
                if not (rest := text[start:].lstrip()):
                    return
                line += text.count(b"\n", counted, len(text) - len(rest))
                raise RelayError("invalid_frame", f"line {line}: not JSON: text follows the array")
        elif symbol in b"]}":
            depth -= 1
            if depth == 0:
                break
    item = text[start:].lstrip()
    line += text.count(b"\n", counted, len(text) - len(item))
    if depth > limits.depth:
        raise RelayError(
            "invalid_frame", f"line {line}: nested deeper than {limits.depth} levels (--max-depth)"
        )
    _frame(item.rstrip(), line, limits)
    raise RelayError("invalid_frame", f"line {line}: not JSON: the array is not closed")
