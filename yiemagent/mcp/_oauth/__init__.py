"""The machinery of `OAuth`. Start with `authorizer.py`."""
