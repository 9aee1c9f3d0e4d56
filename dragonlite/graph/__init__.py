"""Tensors, the primitives behind their operators, gradients, scopes and workspaces."""

# It makes the default workspace, which every tensor needs.
from dragonlite.graph import workspace as workspace
