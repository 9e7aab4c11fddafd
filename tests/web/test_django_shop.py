import subprocess
import sys

from tests.support.docs import ROOT


def test_the_django_view_acts_for_its_user_alone():
    output = subprocess.check_output([sys.executable, "-m", "examples.django_shop"], cwd=ROOT, text=True, timeout=100)
    assert [line for line in output.splitlines() if line.startswith(("Shop", "The"))] == [
        "Shop: Cancelled the Chablis.",
        "Shop: LookupError: the customer has no order 2",
        'Shop: [{"id": 1, "wine": "Chablis", "cancelled": true}]',
        "The neighbour's order is untouched.",
    ]
