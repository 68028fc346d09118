"""One call of an op, with its arguments by name."""

import functools

import torch


def tensors_in(value):
    """The tensors of an argument or result, however its lists are nested."""
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


class Op:
    """An op, and what its schema says."""

    def __init__(self, overload):
        self.overload, self.name = overload, overload._schema.name.partition("::")[2]

    @functools.cached_property
    def parameters(self):
        return {parameter.name: parameter for parameter in self.overload._schema.arguments}

    @functools.cached_property
    def written(self):
        return {name for name, each in self.parameters.items() if each.alias_info and each.alias_info.is_write}

    @functools.cached_property
    def takes_tensor(self):
        return {name for name, each in self.parameters.items() if isinstance(each.type, torch.TensorType)}

    @functools.cached_property
    def tags(self):
        return frozenset(self.overload.tags)


class Call:
    """An `Op` and the arguments that it was given."""

    def __init__(self, op, args, kwargs):
        self.op, self.args, self.kwargs = op, args, kwargs
        self.named = dict(zip(op.parameters, args, strict=False)) | kwargs
        self.tensors = tensors_in(list(self.named.values()))

    def converted(self, convert):
        """The `args` and `kwargs` after `convert(name, value)`."""
        args = [convert(name, value) for name, value in zip(self.op.parameters, self.args, strict=False)]
        return args, {name: convert(name, value) for name, value in self.kwargs.items()}
