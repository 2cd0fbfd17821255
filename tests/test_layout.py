"""Rules for the tree itself."""

import ast
import gc
import re
from collections import defaultdict

from tests.support.harness import REPO


def nodes_under(*folders):
    gc.collect()  # before 3.11.8, a finalizer that prints a traceback in mid-parse breaks `ast`
    for folder in folders:
        for path in (REPO / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                yield str(path.relative_to(REPO)), node


def imports_under(*folders):
    """(file, dotted name) for each name that a file imports."""
    for path, node in nodes_under(*folders):
        if isinstance(node, ast.Import):
            yield from ((path, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def test_no_test_module_or_conftest_is_imported():
    """What tests share belongs in tests/support."""
    imports = list(imports_under("tests", "extras"))
    assert ("tests/test_layout.py", "tests.support.harness.REPO") in imports
    assert [each for each in imports if re.search(r"(^|\.)(test_|conftest)", each[1])] == []


def test_tests_import_nothing_from_extras():
    """The benchmarks build on tests/support, and not the other way round."""
    assert [each for each in imports_under("tests") if each[1].startswith("extras")] == []


def test_each_class_in_the_source_has_a_name_of_its_own():
    """A leading underscore does not make a name different."""
    homes = defaultdict(list)
    for path, node in nodes_under("client", "spool", "rollout_worker"):
        if isinstance(node, ast.ClassDef):
            homes[node.name.lstrip("_")].append(path)
    assert homes["RolloutClient"] == ["client/rollout_client/client.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
