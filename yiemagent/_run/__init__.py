"""The parts of one run. `yiemagent/loop.py` puts them together."""
