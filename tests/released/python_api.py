"""The importable names and signatures, saved as stubs and compared by griffe."""

import ast
import re
import tempfile
from inspect import Parameter, Signature
from itertools import zip_longest
from pathlib import Path

import griffe

PACKAGES = ("vllm_images", "vllm_tools", "strip_pins")
HEADER = re.compile(r"^# file: (.*)\n", re.MULTILINE)


class Tuples(griffe.Extension):
    def on_module_members(self, *, node, mod, **_):
        """griffe skips `a, b = c, d`."""
        for line in node.body:
            if isinstance(line, ast.Assign) and isinstance(line.targets[0], ast.Tuple):
                for name, value in zip_longest(line.targets[0].elts, getattr(line.value, "elts", [])):
                    mod.set_member(
                        name.id, griffe.Attribute(name.id, value=griffe.safe_get_expression(value, mod))
                    )

    def on_class_members(self, *, cls, **_):
        """Gives a named tuple a constructor, as griffe does for a dataclass."""
        if "NamedTuple" in map(str, cls.bases):
            fields = {
                name: each.value for name, each in cls.members.items() if "instance-attribute" in each.labels
            }
            kind = griffe.ParameterKind.positional_or_keyword
            parameters = (
                griffe.Parameter(name, kind=kind, default=value)
                for name, value in ({"self": None} | fields).items()
            )
            cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters)))


def _load(*folders):
    extensions = griffe.load_extensions(Tuples())
    loader = griffe.GriffeLoader(extensions=extensions, search_paths=folders, allow_inspection=False)
    packages = [loader.load(name, try_relative_path=False) for name in PACKAGES]
    loader.resolve_aliases(implicit=True, external=False)
    return packages


def _modules(module):
    yield module
    for _, member in sorted(module.members.items()):
        if not member.is_alias and member.is_module:
            yield from _modules(member)


def _signature(function):
    def convert(each):
        optional = not (each.required or each.kind.name.startswith("var_"))
        kind = getattr(Parameter, each.kind.name.upper())
        return Parameter(each.name, kind, default=... if optional else Parameter.empty)

    return str(Signature([convert(each) for each in function.parameters])).replace("=Ellipsis", "=...")


def _stub(parent):
    """Values, defaults and annotations are left out, because they may change."""
    for name, member in sorted(parent.members.items()):
        if not member.is_public or name == "__all__":
            continue
        if member.is_alias or member.is_attribute:
            yield f"{name} = ..."
        elif member.is_function:
            yield f"def {name}{_signature(member)}: ..."
        elif member.is_class:
            yield f"class {name}:"
            yield from (f"    {line}" for line in [*_stub(member)] or ["..."])


def stubs(root):
    """One text for all modules of a checkout."""
    lines = []
    for package in _load(root / "src", root / "tools"):
        for module in _modules(package):
            file = module.path.replace(".", "/") + ("/__init__.py" if module.is_init_module else ".py")
            lines += [f"# file: {file}", *_stub(module)]
    return "\n".join(lines) + "\n"


def files(text):
    return dict(zip(*[iter(HEADER.split(text)[1:])] * 2, strict=True))


def _resolve(member):
    """What a re-export or `Old = New` stands for. griffe would accept either without looking at it."""
    if member.is_alias:
        path = member.target_path
    elif member.is_attribute and isinstance(member.value, griffe.ExprName | griffe.ExprAttribute):
        path = member.value.canonical_path
    else:
        return member
    if not path.startswith(PACKAGES) or path == member.path:
        return member
    try:
        return _resolve(member.parent.modules_collection.get_member(path))
    except KeyError:
        return None if member.is_alias else member


def breaks(text, root):
    """What the stubs promise and the checkout no longer gives."""
    with tempfile.TemporaryDirectory() as folder:
        for file, stub in files(text).items():
            Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, file).write_text(stub)
        released = _load(folder)
    current = _load(root / "src", root / "tools")
    for module in [module for package in current for module in _modules(package)]:
        resolved = {name: _resolve(member) for name, member in module.members.items()}
        module.members = {name: member for name, member in resolved.items() if member is not None}
    found = []
    for old, new in zip(released, current, strict=True):
        for each in griffe.find_breaking_changes(old, new):
            # The stubs do not say what a default or a constant was.
            was_constant = each.old_value is griffe.Kind.ATTRIBUTE
            if was_constant or each.kind is griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT:
                continue
            parameter = each.old_value or each.new_value
            named = f"({parameter.name})" if isinstance(parameter, griffe.Parameter) else ""
            found.append(f"{each.obj.path}{named}: {each.kind.value}")
    return sorted(found)
