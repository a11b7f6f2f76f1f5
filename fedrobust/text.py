"""Turn the bytes of a user's file into text. Every reader of such files asks here."""

from collections.abc import Iterable
from itertools import islice

import chardet

_TELLING_LINES = 1000
_ODDS: dict[str | None, float] = {"cp1252": 2.2}
"""One or two accents fit several code pages, of which Windows-1252 is by far the most used. On
short Western text, chardet can give another about twice its confidence."""


def encoding_of(lines: Iterable[bytes]) -> str:
    """The name of the codec for a file with these lines.

    chardet is shown only lines that are not ASCII. Shown all, it takes any file that is mostly
    English for Windows-1252. Nor is it shown the broken lines of a file that is mostly UTF-8.
    """
    telling = list(islice((line for line in lines if not line.isascii()), _TELLING_LINES))
    sound = [line for line in telling if line.decode(errors="ignore").encode() == line]
    guesses = chardet.detect_all(
        b"".join(sound if 2 * len(sound) >= len(telling) else telling),
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
    )
    best = max(guesses, key=lambda guess: guess["confidence"] * _ODDS.get(guess["encoding"], 1))
    return best["encoding"] or "utf-8"


def decoded(content: bytes) -> str:
    return content.decode(encoding_of(content.splitlines(keepends=True)), errors="replace")
