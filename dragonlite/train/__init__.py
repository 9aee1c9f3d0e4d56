"""The training toolkit. Each tool takes a Caffe net or a scripted model alike."""

from dragonlite.train.hooks import Hook, HookHandle, WeightNormClipHook

__all__ = ["Hook", "HookHandle", "WeightNormClipHook"]
