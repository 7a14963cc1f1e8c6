"""The package's layers, as docs/architecture.md draws them."""

import ast
import graphlib
import re

import pytest
from helpers import ROOT

pytestmark = pytest.mark.once
PACKAGE = ROOT / "keras_aradals"
# From the top down. A module imports its own part, and parts that stand later.
ORDER = [
    *("__main__", "__init__", "cli", "serving", "monitoring", "evaluation", "plots", "shift"),
    *("datasets", "architectures", "distribute", "baselines", "callbacks", "decisions"),
    *("calibration", "ensemble", "attacks", "losses", "metrics", "ood", "augmentation"),
    *("predictions", "models", "tasks", "data", "math", "keras_internals", "backend", "utils"),
]
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def parse_module(name):
    return ast.parse(MODULES[name].read_text(encoding="utf-8"))


def list_imports(name):
    """Yield the package's modules that `name` imports, type-only imports included."""
    for node in ast.walk(parse_module(name)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(PACKAGE.name):
            for alias in node.names:
                module = f"{node.module}.{alias.name}".partition(".")[2]
                yield module if module in MODULES else node.module.partition(".")[2] or "__init__"


def get_level(name):
    return ORDER.index(name.split(".")[0])


def test_imports_point_down_without_cycles():
    graph = {name: set(list_imports(name)) for name in MODULES}
    assert not [(a, b) for a in graph for b in graph[a] if get_level(b) < get_level(a)]
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_init_files_define_no_function_or_class():
    packages = [name for name, path in MODULES.items() if path.stem == "__init__"]
    nodes = ((name, node) for name in packages for node in ast.walk(parse_module(name)))
    assert not [name for name, node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]


def test_architecture_page_lists_every_package_in_order():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    listed = re.findall(r"^[├└]── (\w+)", page, re.M)
    assert listed == [part for part in ORDER if not part.startswith("__")]


def test_private_keras_names_are_used_only_in_keras_internals():
    def list_foreign_private_names(tree):
        nodes = list(ast.walk(tree))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        defined |= {"_replace", "_asdict", "_fields"}
        defined |= {
            a.attr for a in attributes if ast.unparse(a.value) in ("self", "cls", "super()")
        }
        yield from (
            a.attr for a in attributes if re.match(r"_[a-z]", a.attr) and a.attr not in defined
        )
        modules = (node.module for node in nodes if isinstance(node, ast.ImportFrom))
        yield from (module for module in modules if module.startswith("keras.src"))

    names = [name for name in MODULES if not name.startswith("keras_internals")]
    assert not [
        (n, private) for n in names for private in list_foreign_private_names(parse_module(n))
    ]
