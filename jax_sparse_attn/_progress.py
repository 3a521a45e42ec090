"""Tells the user what a long wait on the host is for."""

import contextlib
import contextvars
import logging
import threading
from collections.abc import Iterator

_PATIENCE_SECONDS = 2.0
_logger = logging.getLogger("jax_sparse_attn")
_is_announced = contextvars.ContextVar("is_announced", default=False)


@contextlib.contextmanager
def announced(work: str, *values: object) -> Iterator[None]:
    """Logs `work % values` if the block is slow, while it still runs. Also a decorator.

    It logs a warning, since Python hides lower levels by default.
    """
    if _is_announced.get():
        yield
        return
    timer = threading.Timer(
        _PATIENCE_SECONDS, _logger.warning, (f"jax_sparse_attn is {work}", *values)
    )
    timer.start()
    token = _is_announced.set(True)
    try:
        yield
    finally:
        timer.cancel()
        _is_announced.reset(token)
