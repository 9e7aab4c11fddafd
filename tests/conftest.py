import os
import signal
import time

import pytest

from tests.support.agents import stop_sweeping
from tests.support.postgres import postgres  # noqa: F401

# A shell starts a background job with Ctrl-C ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_sweeps_between_tests():
    yield
    stop_sweeping()


@pytest.fixture(autouse=True)
def within_one_day():
    """Budgets and spend are counted by the day in UTC, so no test begins just before that changes."""
    until_midnight = -time.time() % (24 * 60 * 60)
    if until_midnight < 45:
        time.sleep(until_midnight)


@pytest.fixture(autouse=True, scope="session")
def no_real_credentials():
    """No test may reach a hosted model through the developer's own environment."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("OPENAI_", "ANTHROPIC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        yield
