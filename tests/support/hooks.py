"""Hooks from plain functions."""

from dragonlite import train


def hook(moment, function):
    class FromFunction(train.Hook):
        hook_type = moment

        def hook(self, *arguments):
            return function(*arguments)

    return FromFunction()
