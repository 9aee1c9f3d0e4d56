"""The graph: tensors, the primitive operators, gradients, scopes and workspaces."""
