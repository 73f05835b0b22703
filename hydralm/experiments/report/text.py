"""Users' text, made safe to show."""

import unicodedata

# These do not print either, but emoji and some scripts are written with them.
JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def printable(text: str, keep: str = "") -> str:
    """With control characters spelt out, as in \\x1b. A terminal would obey them, and XML forbids them."""

    def shown(character: str) -> str:
        safe = (
            character.isprintable() or character in JOINERS + keep or unicodedata.category(character) == "Zs"
        )
        return character if safe else character.encode("unicode_escape").decode()

    return "".join(map(shown, text))
