"""Compiling Python functions with Numba."""

from collections.abc import Callable
from typing import Any

import numba

# Only some fastmath flags are set: NaN and infinity must survive, so that a step that overflows is skipped.
OPTIONS: dict[str, Any] = {"fastmath": {"contract", "arcp"}, "error_model": "numpy", "nogil": True}


def kernel(parallel: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that compiles a function when it is first called. The code is kept on disk for later runs."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        try:
            return numba.njit(function, parallel=parallel, cache=True, **OPTIONS)
        except RuntimeError:  # neither the package's folder nor the user's cache is writable
            return numba.njit(function, parallel=parallel, **OPTIONS)

    return decorate
