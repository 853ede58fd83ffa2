import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import jaxgamma as jg

PACKAGE = Path(jg.__file__).parent
ORDER = [
    "reference",
    "precision",
    "text",
    "errors",
    "runtime",
    "linalg",
    "model",
    "examples",
    "solvers",
    "io",
    "fitting",
    "verification",
    "plot",
    "cli",
    "__main__",
]


def imported_names(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    return names


def imported(path):
    """The parts of the package that a file imports."""
    names = (name for name in imported_names(path) if name.startswith("jaxgamma."))
    return {name.split(".")[1] for name in names} - {"__version__"}


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions count too. A package's own `__init__` comes before its files."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        names = [x if x in paths else x.rpartition(".")[0] or x for x in imported_names(path)]
        names += imported_names(path)
        graph[module] = {x for name in names for x in (name, f"{name}.__init__") if x in paths}
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_each_part_imports_only_from_those_before_it():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert imported(path) <= set(ORDER[: ORDER.index(part) + 1]), path


def test_the_sums_by_iteration_share_no_arithmetic_with_the_solvers():
    assert imported(PACKAGE / "verification/claims/by_iteration.py") == {"runtime", "model"}


def test_the_library_changes_no_other_setting():
    code = """
import jax
jax.config.update("jax_enable_x64", True)
before = dict(jax.config.values)
from jaxgamma import *
assert before.items() <= jax.config.values.items()
jax.config.update("jax_num_cpu_devices", 3)  # This fails once a device has started.
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
