"""Commands for the user to paste."""

from __future__ import annotations

import os
import re

_BARE = re.compile(rf"[\w@%+=:,./{re.escape(os.sep)}-]+")


def command_line(*words: object) -> str:
    return " ".join(_quoted(str(word)) for word in words)


def _quoted(word: str) -> str:
    """Double quotes serve every shell, save that POSIX ones still expand a few characters inside them."""
    if _BARE.fullmatch(word):
        return word
    expands = re.search(r'["$`!]', word) or (os.sep == "/" and "\\" in word)
    return "'" + word.replace("'", "'\\''") + "'" if expands else f'"{word}"'
