"""The graph: tensors, the primitive operators, gradients, scopes and workspaces."""

# Importing this module makes the default workspace, which every tensor needs.
from dragonlite.graph import workspace as workspace
