"""Detect the encoding of a user's text file. Every reader of such files uses this module."""

from collections.abc import Iterable
from itertools import islice

import chardet

_MAX_SAMPLED_LINES = 1000
_CONFIDENCE_FACTORS: dict[str | None, float] = {"cp1252": 2.2}
"""Favours Windows-1252. One or two accents fit several code pages, of which that is by far the most
used. On short Western text, chardet can give another code page about twice its confidence."""


def encoding_of(lines: Iterable[bytes]) -> str:
    """Return the name of the likeliest codec for a file with these lines."""
    # Shown all lines, chardet takes any file that is mostly English for Windows-1252.
    non_ascii_lines = (line for line in lines if not line.isascii())
    sample = list(islice(non_ascii_lines, _MAX_SAMPLED_LINES))
    # In a file that is mostly UTF-8, a few broken lines must not change the result.
    utf8_lines = [line for line in sample if _is_utf8(line)]
    if 2 * len(utf8_lines) >= len(sample):
        sample = utf8_lines

    guesses = chardet.detect_all(
        b"".join(sample),
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
    )
    best = max(
        guesses,
        key=lambda guess: guess["confidence"] * _CONFIDENCE_FACTORS.get(guess["encoding"], 1),
    )
    return best["encoding"] or "utf-8"


def decoded(content: bytes) -> str:
    """Decode a whole file. Bytes that do not fit its encoding become U+FFFD."""
    encoding = encoding_of(content.splitlines(keepends=True))
    return content.decode(encoding, errors="replace")


def _is_utf8(line: bytes) -> bool:
    try:
        line.decode("utf-8")
    except UnicodeDecodeError:
        return False
    return True
