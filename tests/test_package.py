"""The installed package and the examples in the docs."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
from helpers import ROOT
from test_imports import SOURCES, TOP

from nanonvs.errors import Refusal, handle_command_errors


def extract_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_top_files_can_move_into_the_package():
    assert not set(TOP) & {path.stem for path in (ROOT / "nanonvs").iterdir()}


def test_a_refusal_is_one_line_and_a_programming_error_keeps_its_traceback():
    def refuse(_):
        raise Refusal("scene: no photos")

    with pytest.raises(SystemExit, match="^error: scene: no photos$"):
        handle_command_errors(refuse)()
    with pytest.raises(ValueError, match="invalid literal"):
        handle_command_errors(lambda _: int("x"))()


@pytest.mark.parametrize("page", ["README.md", "docs/sampling.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "nanonvs_assets/room", tmp_path / "nanonvs_assets/room")
    monkeypatch.chdir(tmp_path)
    for example in extract_examples(page):
        exec(example, {})
    assert any(tmp_path.glob("*.png"))


@pytest.mark.slow
@pytest.mark.parametrize("install_method", ["wheel", "git", "editable"])
def test_the_installed_package_runs_beside_the_users_own_model_py(install_method, tmp_path):
    work = tmp_path / "work"
    source = work / "nanonvs"
    environment = tmp_path / "environment"

    def run_process(*command, cwd=work):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run([str(part) for part in command], cwd=cwd, env=variables, check=True)

    # The clone is in the user's directory, where Python would take it for a namespace package.
    for name in ("nanonvs", "nanonvs_assets", "scripts"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", *(f"{n}.py" for n in TOP)):
        shutil.copy(ROOT / name, source)
    venv.create(environment)
    python = environment / "bin/python"
    pip = [sys.executable, "-m", "pip", "-q"]
    site = next(environment.glob("lib/*/site-packages"))
    (site / "torch.pth").write_text(sysconfig.get_path("purelib"))  # torch and the rest come from this environment

    if install_method == "wheel":
        (source / "build/lib").mkdir(parents=True)
        (source / "build/lib/left_by_an_earlier_build.py").touch()
        run_process(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        requirement = list(tmp_path.glob("*.whl"))
        top = {name.split("/")[0] for name in zipfile.ZipFile(requirement[0]).namelist() if ".dist-info/" not in name}
        assert top == {"nanonvs", "nanonvs_assets"}
    elif install_method == "git":
        for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            run_process("git", *step.split(), cwd=source)
        requirement = [f"git+{source.as_uri()}"]
    else:
        requirement = ["-e", source]
    run_process(*pip, "--python", python, "install", "--no-deps", "--ignore-installed", *requirement)

    if install_method == "editable":
        with (source / "cape.py").open("a") as file:
            file.write("EDITED = True\n")
        run_process(python, "-c", "from nanonvs.cape import EDITED")
        run_process(python, "train.py", "--help", cwd=source)
    else:
        shutil.rmtree(source)
        assert (site / "nanonvs/model.py").exists()
    run_process(python, "-c", f"from importlib.util import find_spec; assert not any(map(find_spec, {TOP}))")

    for name in TOP:
        (work / f"{name}.py").write_text("IS_USER_FILE = True")
    shutil.copytree(ROOT / "nanonvs_assets/room", room := work / "nanonvs_assets/room")
    modules = [f"nanonvs.{name}" if name in TOP else name for name in SOURCES if not name.startswith("scripts")]
    script = [
        "import model",
        *extract_examples("README.md"),
        f"import {', '.join(modules)}",
        "import data",
        "model.IS_USER_FILE, data.IS_USER_FILE",
    ]
    (work / "example.py").write_text("\n".join(script))
    run_process(python, "example.py")
    assert any(work.glob("*.png"))
    if install_method == "git":  # pip built the same wheel
        return
    run_process(environment / "bin/nanonvs-sample", "--frames", 2, "--size", 32, "--out", "views")
    training = ["--preset", "tiny", "--steps", 1, "--batch", 1, "--validate", 1, "--workers", 1]
    run_process(environment / "bin/nanonvs-train", *training, "--out", "run")
    evaluation = ["--scenes", room, "--views", 1, 2, "--size", 32, "--metrics", "psnr"]
    run_process(environment / "bin/nanonvs-metrics", *evaluation, "--out", "m.json")
    run_process(environment / "bin/nanonvs-viewer", "--help")
    assert all((work / file).exists() for file in ("views/transforms.json", "run/log.jsonl", "m.json"))
