"""The package as a user gets it: built, installed elsewhere, and with none of its extras."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from functools import partial
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.api.support import python_path

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
C_FOLDER = "taskgraph/backends/webgpu/c"
MODULE = "taskgraph/backends/webgpu/_executor" + sysconfig.get_config_var("EXT_SUFFIX")

HAS_COMPILER = shutil.which((os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0])
HAS_HEADERS = Path(sysconfig.get_path("include"), "Python.h").exists()
needs_compiler = pytest.mark.skipif(
    not (HAS_COMPILER and HAS_HEADERS), reason="needs a C compiler and Python.h"
)

LOOP = """
import sys
import numpy as np
import taskgraph as tg

add_one = tg.Kernel('''
    @group(0) @binding(0) var<storage, read_write> data: array<f32>;
    @compute @workgroup_size(256)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        if id.x < arrayLength(&data) { data[id.x] += 1.0; }
    }''')
chunks = np.arange(1 << 20, dtype="f4").reshape(16, -1)
with tg.Scheduler(memory_limit="1MiB", waves=True) as gpu:
    for chunk in chunks:
        x = gpu.upload(chunk)
        gpu.compute(add_one(data=x), threads=x.size)
        gpu.copy_out(x, chunk)
        gpu.free(x)
assert (chunks.ravel() == np.arange(1 << 20) + 1).all()
assert not {"dask", "distributed", "matplotlib", "igraph", "scipy", "tqdm"} & set(sys.modules)
print(gpu.stats().executor, tg.__file__)
"""


def run(*command, cwd=None, **variables):
    environment = os.environ | {"TASKGRAPH_EXECUTOR": ""} | variables
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, so that building leaves nothing in the real one."""
    copy = tmp_path_factory.mktemp("checkout")
    built = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")
    shutil.copytree(ROOT / "taskgraph", copy / "taskgraph", ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, copy)
    git = ("git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy the package"]):
        run(*git, *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def sdist(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir", folder, checkout)
    return next(folder.glob("wgpu_taskgraph-*.tar.gz"))


@pytest.fixture(scope="module", params=[pytest.param("native", marks=needs_compiler), "python"])
def executor(request):
    return request.param


@pytest.fixture(scope="module")
def compiler(executor):
    """The variables for a build that gives that executor."""
    return {} if executor == "native" else {"CC": "false"}


@pytest.fixture(scope="module")
def wheel(sdist, compiler, tmp_path_factory):
    return build_wheel(sdist, tmp_path_factory.mktemp("wheel"), **compiler)


def pip(command, *arguments, **variables):
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    run(sys.executable, "-m", "pip", command, *offline, *arguments, **variables)


def build_wheel(source, folder, **variables):
    pip("wheel", "--wheel-dir", folder, source, **variables)
    return next(folder.glob("wgpu_taskgraph-*.whl"))


def package_files(checkout):
    paths = (checkout / "taskgraph").rglob("*")
    return {path.relative_to(checkout).as_posix() for path in paths if path.is_file()}


def test_the_sdist_holds_the_whole_package_with_its_c_files(checkout, sdist):
    with tarfile.open(sdist) as archive:
        packed = {member.name.partition("/")[2] for member in archive if member.isfile()}
    assert {name for name in packed if name.startswith("taskgraph/")} == package_files(checkout)


def test_the_wheel_holds_the_whole_package_and_nothing_else(checkout, wheel, executor):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    expected = {name for name in package_files(checkout) if not name.startswith(f"{C_FOLDER}/")}
    assert packed == expected | ({MODULE} if executor == "native" else set())
    assert "taskgraph/py.typed" in packed


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_elsewhere_it_runs_the_loop(origin, checkout, wheel, executor, compiler, tmp_path):
    source, site = wheel if origin == "wheel" else f"git+{checkout.as_uri()}", tmp_path / "site"
    pip("install", "--no-compile", "--target", site, source, **compiler)
    run_loop = partial(run, sys.executable, "-c", LOOP, cwd=tmp_path, PYTHONPATH=python_path(site))
    used, imported = run_loop().split(maxsplit=1)
    assert Path(imported.strip()).is_relative_to(site)
    assert used == executor
    if executor == "python":
        with pytest.raises(AssertionError, match=r"No module named .*_executor"):
            run_loop(TASKGRAPH_EXECUTOR="native")


@needs_compiler
def test_a_change_to_a_header_is_compiled(checkout, tmp_path):
    source = shutil.copytree(checkout, tmp_path / "source")
    build_wheel(source, tmp_path, CFLAGS="-O0")
    with open(source / C_FOLDER / "platform.h", "a") as header:
        header.write('__attribute__((used)) static const char mark[] = "a changed header";\n')
    with zipfile.ZipFile(build_wheel(source, tmp_path, CFLAGS="-O0")) as archive:
        assert b"a changed header" in archive.read(MODULE)


def test_every_requirement_is_pinned_to_a_version_that_it_allows():
    lines = (ROOT / "scripts" / "requirements.txt").read_text().splitlines()
    lines = [line for line in lines if not line.startswith("#")]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in lines)
    pins = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            if requirement.name != PROJECT["name"]:
                assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_install_commands_name_the_checkout_and_real_extras():
    texts = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
    text = "\n".join(path.read_text() for path in (*texts, *ROOT.glob("taskgraph/**/*.py")))
    assert not re.findall(r"pip install\s+[\"']?(?:wgpu-)?taskgraph", text)
    named = {
        extra.strip() for extras in re.findall(r"\"\.\[([\w, -]+)\]", text) for extra in extras.split(",")
    }
    assert named
    assert named <= set(PROJECT["optional-dependencies"])


def test_one_file_touches_the_private_parts_of_wgpu():
    """import-linter sees another package only as a whole."""
    private = re.compile(r"(?<![\w.])wgpu\.(backends|_)|from wgpu import .*\b(backends|_)|\._internal\b")
    users = [path.name for path in ROOT.glob("taskgraph/**/*.py") if private.search(path.read_text())]
    assert users == ["native.py"]
