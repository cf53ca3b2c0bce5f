"""Users' text on its way to a terminal."""


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a user's file cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
