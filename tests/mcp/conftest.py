import psutil
import pytest

from .support import eventually, live_threads


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    me = psutil.Process()
    threads, children, descriptors = live_threads(), set(me.children()), me.num_fds()
    yield
    eventually(lambda: set(me.children()) <= children, me.children)
    eventually(lambda: live_threads() <= threads, live_threads)
    eventually(lambda: me.num_fds() <= descriptors, me.net_connections)
