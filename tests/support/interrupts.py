"""Ctrl-C at a chosen line of Python."""

import linecache
import sys


def _enters_or_leaves_a_block(frame):
    """Python looks for no signal between a `with` block's end and the release of its lock."""
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


def interrupted(action, line):
    """Call `action`, raising KeyboardInterrupt just before the `line`th line that it runs.

    Lines count from 0, in every function that this thread calls. False if it ended sooner.
    """
    remaining, here = line, sys._getframe()

    def trace(frame, event, argument):
        nonlocal remaining
        if event == "call":  # the simulated GPU stands for native code, which no signal cuts short
            caller = frame.f_back
            untraced = caller is not here and caller is not None and caller.f_trace is None
            if untraced or "simulated_gpu" in frame.f_code.co_filename:
                return None
        elif event == "line" and not _enters_or_leaves_a_block(frame):
            remaining -= 1
            if remaining < 0:
                raise KeyboardInterrupt  # which also ends the tracing
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(previous)
    return remaining < 0
