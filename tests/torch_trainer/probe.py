"""A task for a server, in a module that loads nothing."""

import sys


def frameworks(store=None):
    return sorted({"jax", "torch"} & sys.modules.keys())
