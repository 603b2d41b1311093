"""Passes a port number through torchrun's own store."""

import datetime
import os
from collections.abc import Callable

from torch.distributed import TCPStore

from algoperf.distributed.env import Launch

_KEY = "algoperf/port"


def port_exchange(
    launch: Launch, timeout_sec: float
) -> tuple[Callable[[int], None], Callable[[], int]]:
    """A function that publishes it, and one that waits for it."""
    timeout = datetime.timedelta(seconds=timeout_sec)
    store = TCPStore(os.environ["MASTER_ADDR"], launch.port, timeout=timeout)
    return lambda port: store.set(_KEY, str(port)), lambda: int(store.get(_KEY))
