"""Install the simulated devices when torch is imported, unless that torch was built for real ones."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path


class _AroundImport:
    def find_spec(self, name, path=None, target=None):
        if name not in ("torch", "triton") or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        libraries = Path(PathFinder.find_spec("torch").origin).with_name("lib")
        if (libraries / "libtorch_cuda.so").exists():
            return None
        from simulated_cuda import loading

        execute, install = spec.loader.exec_module, loading.with_torch if name == "torch" else loading.with_triton
        spec.loader.exec_module = lambda module: install(lambda: execute(module), libraries)
        return spec


sys.meta_path.insert(0, _AroundImport())
