"""Figures as the diagnostic commands write them. Sizes are binary, like the settings."""

import humanfriendly


def size(amount: float) -> str:
    return str(humanfriendly.format_size(round(amount), binary=True))


def seconds(amount: float) -> str:
    return f"{amount:,.0f} s" if amount >= 100 else f"{amount:.{1 if amount >= 10 else 2}f} s"


def count(amount: float, noun: str = "") -> str:
    if noun and round(amount) != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{amount:,.0f} {noun}".strip()


def dollars(amount: float) -> str:
    return f"${amount:,.{2 if amount >= 1 else 4 if amount >= 0.001 else 6}f}"
