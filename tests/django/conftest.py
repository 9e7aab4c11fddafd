from tests.support.agents import no_thread_is_left  # noqa: F401
