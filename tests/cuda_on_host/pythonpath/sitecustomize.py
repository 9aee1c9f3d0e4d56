"""Makes `import cupy` give the simulated GPU. Every Python started under `run` imports this."""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class CupyFinder:
    """Finds the pinned CuPy, ahead of any that the environment has."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in ("cupy", "cupyx", "cupy_backends"):
            return None
        from simulated_gpu import install

        spec = PathFinder.find_spec(name, [str(install.cupy())])
        spec.loader = RedirectingLoader(name, spec.origin)
        return spec


class RedirectingLoader(SourceFileLoader):
    """Redirects CuPy as it is imported; `find_spec` alone leaves it unloaded."""

    def exec_module(self, module):
        from simulated_gpu import redirect

        redirect.use_pinned_packages()
        super().exec_module(module)
        if self.name == "cupy_backends":
            redirect.replace_cuda_api()
        elif self.name == "cupy":
            redirect.replace_compiler()


def run_hidden_sitecustomize():
    """Runs the module of the same name that this one hides, if there is one."""
    here = os.path.dirname(__file__)
    later = sys.path[sys.path.index(here) :]
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in later if entry != here])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, CupyFinder)
run_hidden_sitecustomize()
