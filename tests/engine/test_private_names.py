"""A folder of the package uses only those private attributes that it defines, or that its classes inherit."""

import ast
import functools
from collections import defaultdict
from pathlib import Path

import taskgraph

NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make", "_field_defaults"}  # public, despite their looks
OF_OTHER_LIBRARIES = {
    "backends/webgpu/native.py": {"_internal", "_release", "_get_proxy_stack"},  # wgpu's handles
    "driver/runner.py": {"_is_owned"},  # of RLock
    "driver/waits.py": {"_get_running_loop"},  # of asyncio, which exports it
    "graph/origin.py": {"_getframe"},
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_own(attribute):
    return getattr(getattr(attribute.value, "func", attribute.value), "id", "") in ("self", "cls", "super")


def defined_by(definition):
    """A class's methods, fields and slots, and what it assigns on `self`."""
    names = set()
    for statement in definition.body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            parts = list(ast.walk(statement))
            stored = {each.id for each in parts if isinstance(each, ast.Name) and type(each.ctx) is ast.Store}
            slots = [each.value for each in parts if isinstance(each, ast.Constant)]
            names.update(stored, slots if "__slots__" in stored else ())
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store and is_own(node):
            names.add(node.attr)
    return names


def uses_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and not is_own(node):
            yield node.lineno, node.attr, ast.unparse(node)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "setattr", "hasattr"):
            subject, name = node.args[:2]
            if isinstance(name, ast.Constant) and ast.unparse(subject) not in ("self", "cls"):
                yield node.lineno, name.value, ast.unparse(node)


@functools.cache
def trespasses(package):
    """Returns each use of a private name that the folder has no claim to, with the folders that define it."""
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in sorted(package.rglob("*.py"))}
    classes, imports = {}, {}
    for path, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                classes[path, node.name] = node
            elif isinstance(node, ast.ImportFrom) and node.module:
                source = package.parent.joinpath(*node.module.split(".")).with_suffix(".py")
                imports |= {(path, each.asname or each.name): (source, each.name) for each in node.names}

    def inherited(key):
        if key not in classes:
            return inherited(imports[key]) if key in imports else set()
        bases = [ast.unparse(base).partition("[")[0] for base in classes[key].bases]
        return defined_by(classes[key]).union(*(inherited((key[0], base)) for base in bases))

    claims, definers = defaultdict(set), defaultdict(set)
    for (path, name), definition in classes.items():
        claims[path.parent] |= inherited((path, name))
        for each in defined_by(definition):
            definers[each].add(path.parent.name)
    return [
        (f"{path.relative_to(package).as_posix()}:{line}: {text}", sorted(definers[name]))
        for path, tree in trees.items()
        for line, name, text in sorted(uses_in(tree))
        if is_private(name)
        and name not in claims[path.parent] | NAMED_TUPLES
        and name not in OF_OTHER_LIBRARIES.get(path.relative_to(package).as_posix(), ())
    ]


def test_no_folder_uses_the_private_attributes_of_another():
    found = [f"{use}, of {owners}" for use, owners in trespasses(Path(taskgraph.__file__).parent) if owners]
    assert not found, "\n".join(found)


def test_only_the_listed_private_attributes_of_other_libraries_are_used():
    found = [use for use, owners in trespasses(Path(taskgraph.__file__).parent) if not owners]
    assert not found, "\n".join(found)


def test_the_search_tells_owners_and_heirs_from_strangers(tmp_path):
    sources = {
        "owner": "class A:\n __slots__ = ('_slot',)\n def _f(self): self._set = 1",
        "heir": "from package.owner.code import A as Base\nclass B(Base[int]): pass",
        "stranger": "class A: pass\nclass B(A): pass",
    }
    for folder, source in sources.items():
        (tmp_path / "package" / folder).mkdir(parents=True)
        uses = "\nx._slot, x._f(), getattr(x, '_set'), x.__class__, x.public"
        (tmp_path / "package" / folder / "code.py").write_text(source + uses)
    assert trespasses(tmp_path / "package") == [
        (f"stranger/code.py:3: {text}", ["owner"]) for text in ("x._f", "getattr(x, '_set')", "x._slot")
    ]
