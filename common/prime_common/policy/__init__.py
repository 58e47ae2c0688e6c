"""The model under training: loading it, sampling from it with seeded noise, and replaying what it sampled."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prime_common.errors import Cancelled as Cancelled
from prime_common.policy.errors import OutOfMemory as OutOfMemory
from prime_common.policy.errors import ReferenceMismatch as ReferenceMismatch

if TYPE_CHECKING:
    from prime_common.policy.generation.decoding import generate as generate
    from prime_common.policy.hardware.devices import choose_devices as choose_devices
    from prime_common.policy.loading.folder import read_weights as read_weights
    from prime_common.policy.loading.model import Policy as Policy
    from prime_common.policy.verifying.reference import check_reference as check_reference
    from prime_common.policy.verifying.reference import make_reference as make_reference
    from prime_common.policy.verifying.replaying import prove as prove
    from prime_common.policy.verifying.replaying import replay as replay
else:
    _MODULES = {
        "generate": "generation.decoding",
        "choose_devices": "hardware.devices",
        "read_weights": "loading.folder",
        "Policy": "loading.model",
        "check_reference": "verifying.reference",
        "make_reference": "verifying.reference",
        "prove": "verifying.replaying",
        "replay": "verifying.replaying",
    }

    def __getattr__(name: str) -> Any:
        # Importing torch and transformers takes seconds, which a caller that only names an error should not pay.
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
