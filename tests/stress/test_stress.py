from contextlib import closing

import pytest

from tests.stress.rounds import Model, Round


@pytest.mark.no_cover
@pytest.mark.parametrize("seed", range(12))
def test_the_promises_hold_after_a_round_of_random_operations(seed):
    with closing(Model()) as model:
        outcomes = Round(seed, model).play(160)
    assert outcomes["response"] > 0
