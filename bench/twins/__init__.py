"""Each forward op in PyTorch. A module here holds one family, as `TWINS`: op names to `lambda *inputs, **attrs`."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any


def all_twins() -> dict[str, Callable[..., Any]]:
    modules = (importlib.import_module(module.name) for module in pkgutil.iter_modules(__path__, f"{__name__}."))
    return {name: twin for module in modules for name, twin in module.TWINS.items()}
