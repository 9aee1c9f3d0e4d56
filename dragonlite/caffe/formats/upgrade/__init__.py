"""Nets and solvers in Caffe's older syntaxes, rewritten in the current one.

Every field keeps its line, so later errors point into the file as the user wrote it.
"""

from dragonlite.caffe.formats.upgrade.net import upgrade_net
from dragonlite.caffe.formats.upgrade.solver import upgrade_solver

__all__ = ["upgrade_net", "upgrade_solver"]
