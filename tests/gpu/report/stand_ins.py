"""Lets the model code run where only PyTorch and transformers are installed.

Its records, such as a `Sampling`, are pydantic models, and their modules also import the signing libraries. Without
pydantic they become plain records that check nothing. Nothing here signs. No tensor's path changes.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

_LIBRARIES = {"pydantic": ["pydantic_core"], "coincurve": [], "eth_hash": ["eth_hash.auto"]}
_DOCUMENTS = ["prime_common.protocol.messages", "prime_common.runtime.run", "prime_trainer.settings"]


class Record:
    """A field that is not given has its class's default."""

    def __init__(self, **fields):
        vars(self).update(fields)

    def __iter__(self):
        return iter(vars(self).items())

    def __eq__(self, other):
        return type(self) is type(other) and vars(self) == vars(other)

    def model_copy(self, update):
        return type(self)(**vars(self) | update)


class Declaration:
    """Whatever else a module imports: a type, an annotation's marker, or a validator that is never called."""

    def __init__(self, *_, **__):
        pass

    def __call__(self, validator):
        return validator


def _field(default=None, default_factory=None, **_):
    # In an annotation, the result is ignored.
    return default_factory() if default_factory else default


class _Library(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return {"BaseModel": Record, "Field": _field}.get(name, Declaration)


def import_documents():
    """Gives the libraries that were missing. Their stand-ins are gone again before any other library could see them."""
    missing = [name for name in _LIBRARIES if find_spec(name) is None]
    stand_ins = {module: _Library(module) for name in missing for module in (name, *_LIBRARIES[name])}
    sys.modules.update(stand_ins)
    try:
        for module in _DOCUMENTS:
            import_module(module)
    finally:
        for module in stand_ins:
            del sys.modules[module]
    return missing
