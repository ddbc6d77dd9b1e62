"""The source's structure: imports go in one direction, and no two classes share a name."""

import ast
import graphlib
import runpy
from collections import defaultdict
from functools import cache
from importlib.util import resolve_name

from helpers import ROOT

TOP = runpy.run_path(ROOT / "scripts/editable/nanonvs.py")["TOP"]
METHOD, COMMANDS = TOP[:8], TOP[8:]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("*.py"), *ROOT.glob("nanonvs/**/*.py"), *ROOT.glob("scripts/*.py")]
    if path.name != "setup.py"
}
# A module imports only from its own layer and from earlier ones. None stands for every other module of nanonvs/.
LAYERS = [
    *([module] for module in METHOD),
    ["nanonvs.errors", "nanonvs.files", "nanonvs.device", "nanonvs.kernels", "nanonvs.shards"],
    ["nanonvs.scenes"],
    ["nanonvs.synthetic"],
    ["nanonvs.models"],
    ["nanonvs.pretrained"],
    ["nanonvs.legacy"],
    ["nanonvs.architectures", "nanonvs.checkpoint"],
    [None],
    ["nanonvs.evaluation", "nanonvs.viewing"],
    ["nanonvs.training"],
    [*COMMANDS, "scripts"],
]
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer}


@cache
def parse_module(module):
    return ast.parse(SOURCES[module].read_text("utf-8"))


def list_imports(module):
    """The project's modules that `module` imports, at its top or inside a function."""
    package = ".".join(SOURCES[module].parent.relative_to(ROOT).parts)
    names = set()
    for node in ast.walk(parse_module(module)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            children = (f"{parent}.{alias.name}" for alias in node.names)
            names |= {child if child in SOURCES else parent for child in children}
    return names & SOURCES.keys()


def get_layer_index(module):
    """Raises KeyError for a top-level file or a subpackage that LAYERS does not list."""
    root, *rest = module.split(".")
    if root != "nanonvs":
        return LAYER_INDICES[root]
    name = ".".join([root, *rest[:1]])
    is_listed = name in LAYER_INDICES or (rest and (ROOT / root / rest[0]).is_dir())
    return LAYER_INDICES[name if is_listed else None]


def list_import_edges():
    return [(module, imported) for module in SOURCES for imported in sorted(list_imports(module))]


def test_no_module_imports_from_a_later_layer():
    assert [edge for edge in list_import_edges() if get_layer_index(edge[0]) < get_layer_index(edge[1])] == []


def test_there_is_no_import_cycle():
    graphlib.TopologicalSorter({module: list_imports(module) for module in SOURCES}).prepare()


def test_only_the_architecture_table_imports_legacy_networks():
    importers = {module for module, imported in list_import_edges() if imported.startswith("nanonvs.legacy")}
    assert {module for module in importers if not module.startswith("nanonvs.legacy")} == {"nanonvs.architectures"}


def test_no_two_classes_share_a_name():
    modules_by_name = defaultdict(list)
    for module in SOURCES:
        for node in ast.walk(parse_module(module)):
            if isinstance(node, ast.ClassDef):
                modules_by_name[node.name].append(module)
    assert {name: modules for name, modules in modules_by_name.items() if len(modules) > 1} == {}
