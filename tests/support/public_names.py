"""List the names that a release offers to programs without an engine, with the arguments of each.

`python -m tests.support.public_names MODULE...` prints the list for the installed Foredraft. Each file
`tests/released/*/names.txt` is such a list. A line is `module:name`, or `module:Class.attribute`, followed by
the parameters if it can be called. A parameter that has a default ends in `=`.
"""

import ast
import inspect
import sys
from importlib import import_module


def parameters(function):
    """As a list of words, or None for what has no signature."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    words = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            words.append("*")
        elif parameter.kind is parameter.VAR_KEYWORD:
            words.append("**")
        else:
            if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
                words.append("*")
            words.append(parameter.name if parameter.default is parameter.empty else f"{parameter.name}=")
    return words


def _assigned(statement):
    """The names that a statement of a module or of a class defines."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]


def attributes(definition):
    """Those that the body of a class defines, and those that its methods set on `self`."""
    names = [name for statement in definition.body for name in _assigned(statement)]
    for node in ast.walk(definition):
        is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_stored and getattr(node.value, "id", None) == "self":
            names.append(node.attr)
    return sorted({name for name in names if not name.startswith("_")})


def _line(path, value):
    words = parameters(value) if inspect.isroutine(value) or inspect.isclass(value) else None
    return path if words is None else f"{path}({', '.join(words)})"


def describe(module_name):
    module = import_module(module_name)
    for statement in ast.parse(inspect.getsource(module)).body:
        for name in _assigned(statement):
            if name.startswith("_") or name == "logger":
                continue
            value = getattr(module, name)
            yield _line(f"{module_name}:{name}", value)
            if isinstance(statement, ast.ClassDef):
                for attribute in attributes(statement):
                    yield _line(f"{module_name}:{name}.{attribute}", getattr(value, attribute, None))


if __name__ == "__main__":
    for module_name in sys.argv[1:]:
        for line in describe(module_name):
            print(line)
