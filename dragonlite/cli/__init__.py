"""The `dragonlite` command, with a file for each subcommand."""

from dragonlite.cli.app import main

__all__ = ["main"]
