"""The command line: one file for each command. Each imports its workflow only when it runs."""

from quantkit.cli.app import main

__all__ = ["main"]
