"""Gives our `caffe` to child processes: `install()` puts this folder on PYTHONPATH.

Every Python below runs this file as it starts, so it imports nothing heavy until `caffe` is asked
for, and it does no harm in an older Python or in one that has no DragonLite.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_loader
from types import ModuleType
from typing import Any


class CaffeFinder:
    """Finder and loader of the first `import caffe`, which installs the real alias."""

    def find_spec(self: Any, name: str, path: Any, target: Any = None) -> "ModuleSpec | None":
        if name == "caffe" and find_spec("dragonlite"):
            return spec_from_loader(name, self)
        if name == "cv2" and find_spec("dragonlite"):  # OpenCV 5 gets a Caffe importer
            patch = import_module("dragonlite.dnn.patch")
            patch.restore_importer()
            return patch.finder.find_spec(name, path)  # type: ignore[no-any-return]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave making the module to Python, since it is replaced at once."""

    def exec_module(self, module: ModuleType) -> None:
        import_module("dragonlite.caffe.compat.alias").install_for_this_process()


def run_hidden_sitecustomize() -> None:
    """Run the module of the same name that this one hides, if there is one."""
    here = os.path.dirname(__file__)
    later = sys.path[sys.path.index(here) :] if here in sys.path else []
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in later if entry != here])
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, CaffeFinder())
    run_hidden_sitecustomize()
