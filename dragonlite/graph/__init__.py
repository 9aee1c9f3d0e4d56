"""Tensors, the primitives behind their operators, gradients, scopes and workspaces."""
