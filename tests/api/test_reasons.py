"""The table of reason codes against the source."""

import ast
from pathlib import Path

import nodesmith
from nodesmith.api.reasons import CODES

ROOT = Path(nodesmith.__file__).parent
# A provider and the simulated cloud name their own kinds of drift.
SOURCES = [
    ast.parse(f.read_text()) for f in ROOT.rglob("*.py") if not {"providers", "sim"} & set(f.relative_to(ROOT).parts)
]
NODES = [node for tree in SOURCES for node in ast.walk(tree)]


def test_every_code_that_a_reason_is_given_is_in_the_table():
    assigned = (
        n for tree in SOURCES for n in tree.body if isinstance(n, ast.Assign) and isinstance(n.value, ast.Constant)
    )
    constants = {n.targets[0].id: n.value.value for n in assigned}
    given = [n.args[0] for n in NODES if isinstance(n, ast.Call) and getattr(n.func, "id", "") == "Reason" and n.args]
    codes = {arg.value if isinstance(arg, ast.Constant) else constants.get(getattr(arg, "id", "")) for arg in given}
    assert len(codes) > 80
    assert codes - {None, "NodeClassDrift"} <= CODES.keys()


def test_every_code_in_the_table_is_given_somewhere():
    assert CODES.keys() <= {node.value for node in NODES if isinstance(node, ast.Constant)}
