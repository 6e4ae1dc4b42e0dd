"""Downloads that end."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

TIMEOUT_SECONDS = 30


@contextmanager
def timing_out() -> Iterator[None]:
    """torchvision's downloads set no timeout of their own, and would hang for ever."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)
