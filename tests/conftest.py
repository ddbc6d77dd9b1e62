import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY_UNETS

from nanonvs.architectures import ATTENTIONS
from nanonvs.device import configure_allocator


def pytest_addoption(parser):
    parser.addoption("--passed-file", type=Path, help="deselect the tests that it lists, and append those that pass")


def pytest_configure(config):
    configure_allocator()  # as the commands do
    if config.getoption("numprocesses", None):  # pytest-xdist's workers already use every core
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(config, items):
    if (path := config.getoption("passed_file")) and path.exists():
        passed = set(path.read_text("utf-8").splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("passed_file"):
        with path.open("a", encoding="utf-8") as file:
            file.writelines(f"{report.nodeid}\n" for report in terminalreporter.stats.get("passed", []))


@pytest.fixture(autouse=True, scope="session")
def isolate_cache(tmp_path_factory):
    os.environ["NANONVS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reference():
    if not os.environ.get("NANONVS_REFERENCE"):
        pytest.skip("NANONVS_REFERENCE does not name the folder of golden vectors and real scenes")
    return Path(os.environ["NANONVS_REFERENCE"]).resolve()


@pytest.fixture
def golden(reference):
    def load_vectors(name):
        arrays = np.load(reference / "golden" / f"{name}.npz")
        return {key: a.tolist() if a.dtype.kind == "U" else torch.from_numpy(a) for key, a in arrays.items()}

    return load_vectors


@pytest.fixture(params=ATTENTIONS, ids=lambda attention: attention.__name__)
def attention(request):
    """Every frame attention that architectures.py names."""
    return request.param


@pytest.fixture(params=list(TINY_UNETS))
def kind(request):
    """A whole UNet with each of them, and every tiny preset."""
    return request.param
