"""No module outside `tasks/` depends on which task it has."""

import ast
import re

import pytest
from helpers import ROOT

from keras_aradals.tasks.inference import TASKS

pytestmark = pytest.mark.once
PACKAGE = ROOT / "keras_aradals"
NAMES, CLASSES = "|".join(TASKS), "|".join(task.__name__ for task in TASKS.values())
TASK_IDENTITY = re.compile(rf"'({NAMES})'|({CLASSES})(\.name)?")


def list_task_branches(source):
    """Return the lines that compare, match or look up a task's name or class."""
    operands = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            operands += [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
            operands += node.args[1:]
        elif isinstance(node, ast.MatchValue):
            operands.append(node.value)
        elif isinstance(node, ast.MatchClass):
            operands.append(node.cls)
        elif isinstance(node, ast.Dict):
            operands += filter(None, node.keys)
    nodes = (node for operand in operands for node in ast.walk(operand))
    leaves = (node for node in nodes if isinstance(node, ast.Constant | ast.Name))
    return sorted({node.lineno for node in leaves if TASK_IDENTITY.fullmatch(ast.unparse(node))})


def test_list_task_branches_finds_each_form():
    source = """task.name == "multilabel"
task in (None, MulticlassTask.name)
isinstance(task, SegmentationTask)
{"segmentation": 1}[task.name]
match task.name:
    case "multiclass": infer_task(shape, "multilabel")
infer_task(shape, "multilabel")"""
    assert list_task_branches(source) == [1, 2, 3, 4, 6]


def test_modules_outside_tasks_do_not_branch_on_a_task():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "tasks"]
    branches = {path: list_task_branches(path.read_text("utf-8")) for path in paths}
    assert not {str(path.relative_to(PACKAGE)): lines for path, lines in branches.items() if lines}
    assert not re.search(NAMES, (PACKAGE / "evaluation" / "report.html.jinja").read_text("utf-8"))
