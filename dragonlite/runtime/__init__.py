"""Running graphs: devices, compiled and bound plans, and `function`."""
