import pytest

from tests.nats.helpers import run_program
from tests.support.nats import find_nats_server


@pytest.mark.parametrize("start", ["cold", "warm"])
@pytest.mark.parametrize("kind", ["publish", "request", "tool", "event"])
def test_after_an_interrupt_at_any_point_another_threads_call_works_and_the_loop_can_end(kind, start):
    find_nats_server()
    done = run_program("interrupted", kind, start, 60)
    assert (done.stdout, done.returncode) == ("done\n", 0), done.stderr
