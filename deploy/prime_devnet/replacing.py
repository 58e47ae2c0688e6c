"""How a cheater or a rogue gets its own part into a real program, which has no switch for that."""

from types import ModuleType


def replace_part(module: ModuleType, part: type) -> None:
    """From now on `module` makes a `part` where it made the class that `part` extends."""
    for base in part.__mro__[1:]:
        if getattr(module, base.__name__, None) is base:
            return setattr(module, base.__name__, part)
    raise LookupError(f"{module.__name__} uses no class that {part.__name__} extends.")
