"""A save replaces the old file whole, or leaves it as it was."""

import contextlib
import errno
import json
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import taskgraph as tg

PROFILE = tg.Profile(name="new")
NOBODY = 65534

ON_A_FULL_DISK = """
import resource, sys
import taskgraph as tg
from tests.trace.programs import chunk_graph

graph = chunk_graph(1)
trace = graph.compile().estimate(tg.Profile()).timeline
trace._repr_html_()  # matplotlib writes its cache of fonts while there is room
saves = {"trace": trace.save, "profile": tg.Profile().save}
saves |= {"timeline": trace.save_picture, "graph": graph.save_picture}
resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
for name in sys.argv[2:]:
    try:
        saves[name.split(".")[0]](f"{sys.argv[1]}/{name}")
    except OSError as error:
        print(error.errno, error.filename)
"""


def test_a_full_disk_leaves_old_files_whole_and_nothing_else(tmp_path, pytestconfig):
    names = ["trace.json", "profile.json", "timeline.svg", "timeline.png", "graph.html"]
    old = {name: name.encode() * 100 for name in names}
    for name, content in old.items():
        (tmp_path / name).write_bytes(content)
    names.append("trace.new.json")
    command = [sys.executable, "-B", "-c", ON_A_FULL_DISK, tmp_path, *names]
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert printed.splitlines() == [f"{errno.EFBIG} {tmp_path / name}" for name in names]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == old


def test_an_interrupt_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (path := tmp_path / "a").write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        PROFILE.save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_new_file_has_the_usual_permissions_and_an_old_one_keeps_its_own(tmp_path):
    (usual := tmp_path / "usual").touch()
    PROFILE.save(path := tmp_path / ("a" * 255))
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o646)
    PROFILE.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o646 and set(tmp_path.iterdir()) == {usual, path}


def test_a_read_only_file_is_not_replaced():
    with tempfile.TemporaryDirectory() as folder:  # only their owner can reach pytest's folders
        Path(folder).chmod(0o777)
        writable, read_only = Path(folder, "writable"), Path(folder, "read only")
        for path, mode in ((writable, 0o666), (read_only, 0o444)):
            path.write_text("old")
            path.chmod(mode)
        with as_an_ordinary_user():
            PROFILE.save(writable)
            with pytest.raises(PermissionError):
                PROFILE.save(read_only)
        assert tg.Profile.load(writable) == PROFILE
        assert read_only.read_text() == "old"


@contextlib.contextmanager
def as_an_ordinary_user():
    """Root may write any file."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("dangling", [False, True])
def test_links_are_followed(tmp_path, dangling):
    (tmp_path / "folder").mkdir()
    if not dangling:
        (tmp_path / "folder/real").write_text("old")
    (link := tmp_path / "link").symlink_to("folder/real")
    PROFILE.save(link)
    assert link.is_symlink() and tg.Profile.load(tmp_path / "folder/real") == PROFILE


@pytest.mark.parametrize("name", ["missing/a", ".", "loop"])
def test_an_error_names_the_callers_path(tmp_path, name):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError) as caught:
        PROFILE.save(tmp_path / name)
    assert caught.value.filename == str(tmp_path / name)


def test_a_named_pipe_stays_one(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        PROFILE.save(path)
        assert json.load(reader)["name"] == "new" and path.is_fifo()


def test_standard_output_works_as_a_pipe_and_as_a_file(tmp_path):
    command = [sys.executable, "-c", "import taskgraph as tg; tg.Profile(name='new').save('/dev/stdout')"]
    assert json.loads(subprocess.check_output(command))["name"] == "new"
    with open(tmp_path / "output", "w+") as file:
        subprocess.run(command, stdout=file, check=True)
        file.seek(0)
        assert json.load(file)["name"] == "new"
