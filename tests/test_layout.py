import ast
from collections import Counter

from tests.conftest import ROOT

MODULES = [path for path in (ROOT / "trtbisect").rglob("*.py") if not path.name.startswith("__")]


def test_a_class_name_has_one_meaning():
    statements = (statement for path in MODULES for statement in ast.parse(path.read_text()).body)
    names = Counter(statement.name.lstrip("_") for statement in statements if isinstance(statement, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_docs_show_every_module():
    lines = (ROOT / "docs/architecture.md").read_text().splitlines()

    def is_shown(path):
        folder = path.parent.relative_to(ROOT / "trtbisect")
        rows = [line for line in lines if not folder.parts or line.startswith(f"| `{folder}/`")]
        return any(f"`{path.stem}`" in row or f"`{path.name}`" in row for row in rows)

    assert [str(path.relative_to(ROOT)) for path in MODULES if not is_shown(path)] == []
