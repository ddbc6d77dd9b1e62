"""Install one name: the top files go inside the package. scripts/editable/nanonvs.py says why, and how."""

import runpy
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel

layout = runpy.run_path("scripts/editable/nanonvs.py")


class BuildPy(build_py):
    def run(self) -> None:
        shutil.rmtree(self.build_lib, ignore_errors=True)  # else an earlier build's modules enter the wheel
        super().run()

    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        top = [(package, name, f"{name}.py") for name in layout["TOP"] if package == "nanonvs"]
        return super().find_package_modules(package, package_dir) + top

    def build_module(self, module: str, module_file: str, package: str) -> None:
        copy = Path(super().build_module(module, module_file, package)[0])
        copy.write_text(layout["prefix_imports"](copy.read_text("utf-8")), "utf-8")


class EditableWheel(editable_wheel):
    def finalize_options(self) -> None:
        self.distribution.package_dir, self.distribution.packages = {"": "scripts/editable"}, []
        super().finalize_options()


setup(cmdclass={"build_py": BuildPy, "editable_wheel": EditableWheel})
