"""The public names and signatures. Lines may be added to public_api.txt; a released line may not change."""

import inspect
import subprocess
import sys
from pathlib import Path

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


def test_names_and_signatures_are_as_pinned():
    pinned = (Path(__file__).parent / "public_api.txt").read_text().splitlines()
    assert [described(*entry) for entry in public_objects()] == pinned


def test_every_public_name_has_a_docstring():
    assert [name for name, value in public_objects() if not (inspect.getdoc(value) or name.endswith("forward"))] == []


def test_the_ops_and_optimizers_import_only_torch():
    code = "import sys, safetrain.ops, safetrain.optim; print({'accelerate', 'hydra', 'rich'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
