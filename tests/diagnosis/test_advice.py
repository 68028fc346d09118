"""Advice that does not work is a bug, so each sentence is earned, followed, and seen to take the fault away."""

import ast
import re
from pathlib import Path

import pytest
import torch

from safetrain.incidents import advice
from tests.diagnosis.advice_cases import CASES

PACKAGE = Path(advice.__file__).parents[1]
NOT_FOLLOWED_HERE = {
    "PERMANENT_PART_SHARDED": "It takes two ranks. tests/sharded/test_guard.py follows it.",
    "PERMANENT_EVERYTHING_SHARDED": "It takes two ranks, and no test follows it.",
    "GATHER_WIDER": "It takes two ranks. tests/sharded/test_guard.py follows it.",
    "SAME_ON_ALL_RANKS": "It takes two ranks. Each healthy run of tests/guard/test_two_ranks.py is what it asks for.",
    "DROP_UNLABELLED": "It takes a transformers Trainer. Each healthy run of tests/hosts is what it asks for.",
    "CHECK_THESE_STEPS": "It takes a Trainer that rolls back. LOWER_THE_RATE_OR_CLIP and CHECK_THE_BATCH say the same.",
    "RESUME_FROM_BEFORE": "It takes a host that rotates its checkpoints, and no test follows it.",
    "SMALLER_MICRO_BATCHES": "It takes a device that runs out of memory, and no test follows it.",
    "DO_WITHOUT_MASTERS": "It takes a full device. tests/guard/test_other_optimizers.py follows its first half.",
    "BF16_WITHOUT_MASTERS": "It takes a full device. tests/guard/test_other_optimizers.py follows its first half.",
    "USE_A_GUARD": "It takes a script that cannot be recorded. Every case here is explained by a Guard.",
}


def pattern(sentence):
    return ".+".join(map(re.escape, re.split(r"\{.*?\}", sentence)))


@pytest.mark.filterwarnings("ignore:std", "ignore:Error detected")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_on_cuda
def test_following_the_advice_takes_the_fault_away(name, device):
    case = CASES[name]
    told = [f"{incident.fix} {incident.outcome}" for incident in case.run(False, device)]
    assert any(re.search(pattern(case.sentence), each) for each in told), told
    torch.manual_seed(0)
    assert case.run(True, device) == []


def test_no_advice_lacks_a_case():
    sentences = {name: sentence for name, sentence in vars(advice).items() if name.isupper()}
    followed = {case.sentence for case in CASES.values()}
    assert {name for name, sentence in sentences.items() if sentence not in followed} == set(NOT_FOLLOWED_HERE)


def positions_of_fix(nodes):
    """For each function or dataclass that takes a `fix`, its position among the arguments."""
    positions = {}
    for node in nodes:
        names = []
        if isinstance(node, ast.FunctionDef):
            names = [each.arg for each in node.args.args if each.arg != "self"]
        elif isinstance(node, ast.ClassDef):
            names = [ast.unparse(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
        if "fix" in names:
            positions[node.name] = names.index("fix")
    return positions


def fixes_in(nodes, positions):
    """The expressions that are passed or assigned as a fix."""
    for node in nodes:
        is_keyword = isinstance(node, ast.keyword) and node.arg == "fix"
        is_assigned = isinstance(node, ast.Assign) and re.search(r"(\b|_)fix$", ast.unparse(node.targets[0]).lower())
        if is_keyword or is_assigned:
            yield node.value
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in positions:
            yield from node.args[positions[node.func.id] :][:1]


def is_text(node):
    """Whether the expression's own words end up in its value. What a call is given does not count."""
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str)
    if isinstance(node, ast.Call):
        return is_text(node.func)
    if isinstance(node, ast.IfExp):
        return is_text(node.body) or is_text(node.orelse)
    return any(map(is_text, ast.iter_child_nodes(node)))


def stray_advice(trees):
    nodes = {file: list(ast.walk(tree)) for file, tree in trees.items()}
    positions = positions_of_fix(node for each in nodes.values() for node in each)
    return [f"{file}:{fix.lineno}" for file in trees for fix in fixes_in(nodes[file], positions) if is_text(fix)]


def test_all_advice_is_in_one_place():
    trees = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
    assert stray_advice(trees) == []


@pytest.mark.parametrize(
    "source",
    [
        "Incident(fix='try again.')",
        "incident.fix = f'try {count} times.'",
        "_FIX = advice.SAFE_LOG + ' Or not.'",
        "def tell(detail, fix): ...\ntell('It failed.', None if known else 'try {}.'.format(1))",
    ],
)
def test_stray_advice_is_noticed(source):
    assert len(stray_advice({"a.py": ast.parse(source)})) == 1
