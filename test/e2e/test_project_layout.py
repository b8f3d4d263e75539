import ast
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import lab

ROOT = Path(__file__).parents[2]
# Each may import those after it, and none before. Names on one line cannot import each other.
LAYERS = [
    {"__main__", "__init__"},
    {"cli"},
    {"api", "testing"},
    {"experiment"},
    {"search"},
    {"train"},
    {"track"},
    {"policy"},
    {"report"},
    {"results"},
    {"store"},
    {"agent"},
    {"spec"},
    {"env"},
    {"algorithm"},
    {"net", "memory"},
    {"compile"},
    {"spaces"},
    {"ops"},
    {"core"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(path): path for path in (ROOT / "lab").rglob("*.py")}


def imports_within_lab(path):
    """Those inside functions and those for type checkers count too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            parts = (f"{node.module}.{alias.name}" for alias in node.names)
            names = [name if name in MODULES else node.module for name in parts]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name.startswith("lab."))


IMPORTS = {name: set(imports_within_lab(path)) - {name} for name, path in MODULES.items()}


def package_of(module):
    return [*module.split("."), "__init__"][1]


def test_imports_point_one_way():
    edges = {(package_of(source), package_of(target)) for source in IMPORTS for target in IMPORTS[source]}
    assert ("algorithm", "net") in edges
    assert [(source, target) for source, target in edges if source != target and RANK[target] <= RANK[source]] == []
    readers = {"report", "results"}
    assert {target for source, target in edges if source in readers} <= {*readers, "core", "store"}


@pytest.mark.parametrize("package", sorted(RANK))
def test_no_modules_import_each_other_in_a_circle(package):
    within = {name: targets for name, targets in IMPORTS.items() if package_of(name) == package}
    assert set(TopologicalSorter(within).static_order()) >= within.keys() != set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import lab.cli, lab; lab.cli._parser().format_help()", "torch numpy pydantic gymnasium pandas rich"),
        ("import lab; lab.load_spec('demo'); lab.run", "ray pandas plotly matplotlib torch._dynamo"),
        ("import lab; lab.load_run", "torch gymnasium ray plotly matplotlib"),
    ],
)
def test_heavy_libraries_load_only_when_used(code, unwanted):
    script = f"import sys; {code}; print([name for name in {unwanted.split()} if name in sys.modules])"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "[]"


def test_each_class_name_has_one_meaning():
    trees = (ast.parse(path.read_text("utf-8")) for path in (ROOT / "lab").rglob("*.py"))
    names = Counter(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_public_name_exists_and_is_documented():
    assert [name for name in lab.__all__ if not getattr(lab, name).__doc__ and name != "Tensor"] == []
    manual = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in lab.__all__ if f"`lab.{name}" not in manual] == []
