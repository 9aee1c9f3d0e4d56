"""The three passes of a convolution in NumPy, written apart from the project's own."""

import numpy as np


def solve(result, x, w, y, strides, before, after, dilations):
    """Overwrites the one of "x", "w" and "y" that `result` names. Channels are axis 1."""
    groups, target = x.shape[1] // w.shape[1], {"x": x, "w": w, "y": y}[result]
    x, w, y = (each.astype(np.float64) for each in (x, w, y))

    def grouped(images):
        return images.reshape(len(images), groups, -1, *images.shape[2:])

    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)])
    total = np.zeros({"x": padded, "w": w, "y": y}[result].shape)
    pixels = "dhw"[: len(strides)]
    for tap in np.ndindex(w.shape[2:]):
        axes = zip(tap, dilations, strides, y.shape[2:], strict=True)
        seen = (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes))
        weights, images = w[..., *tap].reshape(groups, -1, w.shape[1]), grouped(padded[seen])
        if result == "y":
            total += np.einsum("gkc,ngc...->ngk...", weights, images).reshape(y.shape)
        elif result == "x":
            part = np.einsum("gkc,ngk...->ngc...", weights, grouped(y))
            total[seen] += part.reshape(x.shape[:2] + y.shape[2:])
        else:
            part = np.einsum(f"ngk{pixels},ngc{pixels}->gkc", grouped(y), images)
            total[..., *tap] = part.reshape(w.shape[:2])
    if result == "x":
        total = total[..., *(slice(p, p + n) for p, n in zip(before, x.shape[2:], strict=True))]
    target[...] = total
