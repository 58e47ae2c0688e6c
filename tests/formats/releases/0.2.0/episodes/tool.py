def flip(digit: int) -> int:
    """The other digit."""
    return 1 - digit
