"""Keeps other people's text inert in our reports."""


def printable(line: str) -> str:
    """Spell out control characters, which could drive the terminal, forge a line or spoil XML."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
