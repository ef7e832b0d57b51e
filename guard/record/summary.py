"""Users' text in a terminal."""


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot drive the terminal or forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
