"""What `taskgraph` exports, and that the declarations for type checkers keep to what runs."""

import ast
import functools
import inspect
import re
import runpy
import shutil
import subprocess
import sys
import typing
from pathlib import Path
from types import SimpleNamespace

import pytest
from setuptools.config.pyprojecttoml import read_configuration

import taskgraph as tg
from taskgraph.api import signatures

ROOT = Path(__file__).parents[2]
EXPORTED = {name: getattr(tg, name) for name in tg.__all__}
ONLY_THESE = {tg.Node: {"name", "kind"}, tg.Input: {"name"}, tg.Output: {"name"}, tg.WgslType: set()}
"""The other members of these are the package's own, though their names are plain."""
PROTOCOLS = {"__call__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__getitem__", "__await__"}


def hints(annotated):
    networkx = SimpleNamespace(DiGraph=list)  # its own is generic only in its stubs
    return typing.get_type_hints(annotated, localns={"networkx": networkx})


def classes_in(annotation):
    if isinstance(kind := typing.get_origin(annotation) or annotation, type):
        yield kind
    for argument in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from classes_in(argument)


def handed_out_by(subject):
    """The name and the annotation of each public field and result."""
    if not isinstance(subject, type):
        return {"result": hints(subject)["return"]} if callable(subject) else {}
    found = hints(subject)
    for name, member in inspect.getmembers(subject):
        function = (
            member.func if isinstance(member, functools.cached_property) else getattr(member, "fget", member)
        )
        if inspect.isroutine(function) and "taskgraph" in (getattr(function, "__module__", None) or ""):
            found[name] = function
    public = ONLY_THESE.get(subject, {name for name in found if not name.startswith("_")} | PROTOCOLS)
    return {
        name: hints(each)["return"] if inspect.isroutine(each) else each
        for name, each in found.items()
        if name in public
    }


def unexported(exported):
    subjects = exported | {f"ops.{name}": getattr(tg.ops, name) for name in tg.ops.__all__}
    return {
        f"{name}.{member}: {kind.__name__}"
        for name, subject in subjects.items()
        for member, annotation in handed_out_by(subject).items()
        for kind in classes_in(annotation)
        if kind.__module__.startswith("taskgraph") and kind not in exported.values()
    }


def test_every_type_that_a_user_is_handed_is_exported():
    assert unexported(EXPORTED) == set()


def test_a_missing_export_is_noticed():
    fewer = {name: each for name, each in EXPORTED.items() if name not in ("Loan", "Peak", "KernelTime")}
    assert unexported(fewer) >= {"Scope.lend: Loan", "Plan.peak: Peak", "Summary.kernels: KernelTime"}


def test_the_reference_lists_every_type():
    section = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8").partition("\n## Types\n")[2]
    classes = {name for name, each in EXPORTED.items() if isinstance(each, type)}
    assert classes <= set(re.findall(r"`(?:tg\.)?(\w+)", section))


@pytest.mark.parametrize("generic", [tg.Event, tg.UserEvent, tg.Stream, tg.Verbs])
def test_generic_types_take_a_parameter_at_run_time(generic):
    assert typing.get_origin(generic[tg.GraphNode]) is generic


def test_the_user_program_runs():
    runpy.run_path(str(Path(__file__).with_name("user_program.py")), run_name="__main__")


def test_the_declarations_add_nothing_at_run_time():
    assert not [name for name, member in vars(signatures.Signatures).items() if callable(member)]
    assert tg.Scheduler.compute is tg.Verbs.compute


def test_the_declarations_have_the_parameters_of_what_runs():
    """mypy would let a declaration take a keyword that the method lacks."""
    tree = ast.parse(inspect.getsource(signatures))
    classes = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    declared = [node for node in ast.walk(classes["Signatures"]) if isinstance(node, ast.FunctionDef)]
    assert declared
    for function in declared:
        given = function.args
        names = {
            each.arg for each in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs) if each
        }
        if given.kwarg:
            names |= {field.target.id for field in classes[given.kwarg.annotation.slice.id].body}
        assert names == set(inspect.signature(getattr(tg.Scope, function.name)).parameters), function.name


@pytest.mark.filterwarnings("ignore:.*ext-modules.*experimental")
def test_the_build_takes_its_version_from_the_package():
    assert read_configuration(ROOT / "pyproject.toml")["project"]["version"] == tg.__version__


def test_a_bare_checkout_has_a_version_and_imports_nothing_slow(tmp_path):
    shutil.copytree(ROOT / "taskgraph", tmp_path / "taskgraph")
    program = "import sys, taskgraph as tg; print(tg.__version__, tg.__file__, *sys.modules, sep='\\n')"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    version, file, *modules = output.splitlines()
    assert version == tg.__version__
    assert Path(file).is_relative_to(tmp_path)
    assert not {"wgpu", "matplotlib", "networkx"} & set(modules)
