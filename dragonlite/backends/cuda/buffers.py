"""The buffers that every program has after its plan's own, numbered from the end."""

#: The workspace of libraries, at the arena's end.
WORKSPACE = -1
#: Atomic counters of the blocks that have finished their share of a sum. Zeros between launches.
COUNTERS = -2
#: One float32, by which gradients are multiplied before they are rounded to float16.
LOSS_SCALE = -3
