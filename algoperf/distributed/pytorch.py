"""Tells the other ranks the port of rank 0, through torchrun's key-value store."""

import datetime
import os
from collections.abc import Callable

from torch.distributed import TCPStore

from algoperf.distributed.env import Launch

_KEY = "algoperf/port"


def port_exchange(
    launch: Launch, timeout_sec: float
) -> tuple[Callable[[int], None], Callable[[], int]]:
    """Returns two functions: one publishes the port, and the other waits for it and returns it."""
    timeout = datetime.timedelta(seconds=timeout_sec)
    store = TCPStore(os.environ["MASTER_ADDR"], launch.port, timeout=timeout)
    return lambda port: store.set(_KEY, str(port)), lambda: int(store.get(_KEY))
