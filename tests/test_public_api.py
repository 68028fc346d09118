"""The public names, signatures and attributes.

public_api.txt is today's API, so that nothing becomes public by accident: add your line to it.
released_api.txt is what programs rely on, and changes only with a release.
"""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import safetrain
import safetrain.report


def public_objects():
    for module in (safetrain, safetrain.ops, safetrain.optim, safetrain.report):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                continue
            yield f"{module.__name__}.{name}", value
            ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("safetrain")]
            members = {key: member for base in reversed(ours) for key, member in vars(base).items()}
            for key, member in sorted(members.items()):
                if not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                    yield f"{module.__name__}.{name}.{key}", member


def described(name, value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return name
    # A layer's constructor is that of its twin in the installed torch.
    if inspect.isclass(value) and getattr(value.__init__, "__module__", "").startswith("torch"):
        return name
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}"


def attributes():
    """What only an instance shows."""
    model = torch.nn.Linear(2, 1)
    optimizer = safetrain.optim.GuardedAdam(model.parameters())
    comparison = safetrain.compare_precisions(model, lambda m, x: m(x).mean(), torch.ones(2, 2), seconds=0.01)
    instances = {
        "Guard": safetrain.Guard(model, optimizer),
        "Incident": safetrain.Incident(kind="bad_input"),
        "LossScale": safetrain.LossScale(),
        "Rollback": safetrain.Rollback(),
        "Trainer": safetrain.Trainer(model, optimizer, device="cpu"),
        "TrainingHalted": safetrain.TrainingHalted(None),
        "compare_precisions()": comparison,
        "compare_precisions().results[name]": comparison.results["fp16"],
        "optim.GuardedAdam": optimizer,
        "optim.Repair": safetrain.optim.Repair("weight", "negative", 1),
    }
    inherited = {*dir(torch.optim.Adam(model.parameters())), *dir(RuntimeError), "index"}
    for owner, instance in instances.items():
        for key in dir(instance):
            is_ours = key not in inherited or not isinstance(instance, (torch.optim.Optimizer, Exception, tuple))
            if is_ours and not key.startswith("_"):
                yield f"safetrain.{owner}.{key}"


def pinned(file):
    return (Path(__file__).parent / file).read_text().splitlines()


def parsed(line):
    """The name, the arguments before `*` with their defaults, and the keyword-only ones with theirs."""
    name, _, rest = line.partition("(")
    if not line.endswith(")"):
        return line, None, {}
    arguments = ast.parse(f"def f({rest}: ...").body[0].args
    defaults = [default and ast.unparse(default) for default in arguments.kw_defaults]
    keywords = {each.arg: default for each, default in zip(arguments.kwonlyargs, defaults, strict=True)}
    arguments.kwonlyargs, arguments.kw_defaults = [], []
    return name, ast.unparse(arguments), keywords


def breaks(released, current):
    """The released lines that `current` does not honour. It may add keyword-only arguments that have a default."""
    now = {name: (positional, keywords) for name, positional, keywords in map(parsed, current)}

    def holds(name, positional, keywords):
        if name not in now or positional is None:
            return name in now
        added = [default for key, default in now[name][1].items() if key not in keywords]
        return now[name][0] == positional and keywords.items() <= now[name][1].items() and None not in added

    return [line for line in released if not holds(*parsed(line))]


def current_api():
    signed = dict(public_objects())
    return {described(*entry) for entry in signed.items()} | (set(attributes()) - set(signed))


def test_names_signatures_and_attributes_are_as_pinned():
    assert current_api() == set(pinned("public_api.txt"))


def test_the_released_api_still_holds():
    assert breaks(pinned("released_api.txt"), pinned("public_api.txt")) == []


@pytest.mark.parametrize(
    ("line", "is_a_break"),
    [
        ("f(a, b=1, *, new=None, c=2)", False),
        ("f(a, b=1, *, c=2, new)", True),
        ("f(a, b=1, new=None, *, c=2)", True),
        ("f(a, b=1, *, c=3)", True),
        ("f(a, b=1)", True),
        ("f(b, a=1, *, c=2)", True),
        ("g(a, b=1, *, c=2)", True),
    ],
)
def test_only_a_keyword_with_a_default_may_be_added(line, is_a_break):
    assert bool(breaks(["f(a, b=1, *, c=2)"], [line])) == is_a_break


def test_every_public_name_has_a_docstring():
    assert [name for name, value in public_objects() if not (inspect.getdoc(value) or name.endswith("forward"))] == []


def test_the_ops_and_optimizers_import_only_torch():
    code = "import sys, safetrain.ops, safetrain.optim; print({'accelerate', 'hydra', 'rich'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
