"""Checks of whole processes that are too slow or too large for the tests. scripts/check.py runs them."""
