import threading

import psutil
import pytest

from .support import eventually


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    me = psutil.Process()
    threads, children, descriptors = set(threading.enumerate()), set(me.children()), me.num_fds()
    yield
    eventually(lambda: set(me.children()) <= children, me.children)
    eventually(lambda: set(threading.enumerate()) <= threads, threading.enumerate)
    eventually(lambda: me.num_fds() <= descriptors, me.net_connections)
