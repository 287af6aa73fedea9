"""Text from a checkpoint or a tokenizer may hold any character."""


def printable(text: str) -> str:
    """Spells out control characters, on which a terminal would act, and which SVG cannot hold."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
