"""What a remote caller imports: the client and the tensor wire format."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from opserve.client import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # The service imports this package too, and should not wait for httpx.
        if not (name[:1].isupper() or name in ("node", "__all__")):
            raise AttributeError(f"module 'opserve' has no attribute {name!r}")
        return getattr(importlib.import_module("opserve.client"), name)
