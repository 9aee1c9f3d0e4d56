"""Files, limits, locks and the cache: plumbing that knows nothing of tensors."""

import time

#: No module of the package was read much before this moment, in nanoseconds since the epoch.
IMPORTED_AT = time.time_ns()
