"""The mutations and the targets of scripts/fuzz.py."""
