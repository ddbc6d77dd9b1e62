"""What `import nanonvs` finds after `pip install -e .`: the clone's files, under the names that they have in a wheel.

In the clone the top files have plain names, such as `model` and `data`, which a user's own files may have too. Once
installed they are `nanonvs.model` and `nanonvs.data`. A wheel has its imports prefixed when it is built (setup.py).
Here they are prefixed as each file is imported, so edits take effect. A script in the clone's directory needs neither.
"""

import re
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType

ROOT = Path(__file__).resolve().parents[2]
TOP = [
    *("camera", "cape", "rope3d", "attention", "model", "vae", "mmdit", "diffusion"),
    *("data", "train", "sample", "metrics", "viewer", "benchmark"),
]


def prefix_imports(source: str) -> str:
    """Source that imports the top files from the package. Its lines keep their numbers."""
    source = re.sub(rf"(?m)^( *)from ({'|'.join(TOP)}) import ", r"\1from nanonvs.\2 import ", source)
    return re.sub(rf"(?m)^( *)import ({'|'.join(TOP)})\b", r"\1from nanonvs import \2", source)


class Loader(SourceFileLoader):
    def get_code(self, name: str) -> CodeType:
        """Without __pycache__, which holds the same file's code with plain imports."""
        return compile(prefix_imports(Path(self.path).read_text("utf-8")), self.path, "exec")


class Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, rest = name.partition(".")
        if package == "nanonvs":
            stem = ROOT / rest if rest in TOP else ROOT.joinpath(*name.split("."))
            for file in (stem / "__init__.py", stem.with_suffix(".py")):
                if file.is_file():
                    return spec_from_file_location(name, file, loader=Loader(name, str(file)))
        return None


if __name__ == "nanonvs":  # the real package replaces this module
    sys.meta_path.insert(0, Finder())
    spec = Finder().find_spec("nanonvs")
    assert spec and spec.loader
    sys.modules["nanonvs"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["nanonvs"])
