"""Running graphs: devices, segments and their scheduler, training steps, and `function`."""
