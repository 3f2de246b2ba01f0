"""Whatever the text, only ShaderError escapes the preprocessor, and its work is linear and bounded."""

import cProfile
import random
import re
import time
from contextlib import suppress

import pytest

from taskgraph.errors import ShaderError
from taskgraph.wgsl.limits import MAX_NESTING, MAX_SOURCE_CHARACTERS
from taskgraph.wgsl.preprocess import dialect_hint, preprocess
from taskgraph.wgsl.source import File

SEED = """#import a
#define F(x, y) (x + G(y, 1)) // both
#define G(x, ...) x ## u * __VA_ARGS__
#if defined(N) && (N << 1) / 2 > 3 ? 1 : \\
    !M
const a = F(N, /* two /* 2 */ */ 2);
#elif 1 % 2
#error no
#else
#undef N
#endif
#include "a.wgsl"
"""
ODDITIES = [
    "\0",
    "\ud800",
    "é",
    "\n",
    "\r",
    "\n#",
    "##",
    "/*",
    '"',
    "\\",
    "...",
    "0",
    "9" * 30,
    "defined",
    "{N}",
]


def run(text, folder=None):
    return preprocess(File("<wgsl>", text), folder=None, defines={"N": 4}, include=folder)


def chain(link, n):
    return "".join(link.format(this=index, next=index + 1) for index in range(n))


def test_mutated_shaders(tmp_path):
    (tmp_path / "a.wgsl").write_text("#ifndef M\n#define M F(N, N)\n#endif\n")
    rng = random.Random(1)
    accepted = 0
    for _ in range(1000):
        words = re.findall(r" *(?:\w+|##|\S|\n)", SEED)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = rng.randrange(len(words))
            other = rng.choice(words)
            words[at : at + 1] = rng.choice([[], [other], [words[at], other], [rng.choice(ODDITIES)]])
        try:
            source = run("".join(words), tmp_path)
        except ShaderError as error:
            assert re.match(r"\S+:\d+:\d+: ", str(error))
            continue
        accepted += 1
        for text, file, offset, copied in source.pieces:
            assert not copied or file.text.startswith(text, offset)
        dialect_hint(source.text, rng.randrange(len(source.text) + 1))
    assert 50 < accepted < 900


GROWING = {
    "uses": lambda n: "N + " * n,
    "chain": lambda n: chain("#define A{this} A{next}\n", n) + "A0",
    "chain of calls": lambda n: chain("#define A{this}(x) A{next}(x)\n", n) + "A0(1)",
    "parameters": lambda n: f"#define F({chain('a{this},', n)}z) {chain('a{this} ', n)}\nF({'1,' * n}1)",
    "names without a call": lambda n: "#define F(x)\n" + "F /* */ " * n,
    "brackets in an argument": lambda n: "#define F(x) x\nF(" + "(" * n + ")" * n + ")",
    "brackets in a condition": lambda n: "#if " + "!(" * n + "N" + ")" * n + "\n#endif",
    "choices": lambda n: "#if " + "0 ? 1 : " * n + "1\n#endif",
    "conditionals": lambda n: "#if N\n" * n + "#endif\n" * n,
    "branches": lambda n: "#if 0\n" + "#elif 0\n" * n + "#endif",
    "continuations": lambda n: "#define A " + "1 \\\n" * n + "\nA",
    "comments": lambda n: "/*#" * n + "*/" * n,
}


def calls_made(text):
    with cProfile.Profile() as profile:
        run(text)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("shape", GROWING)
def test_long_chains_take_linear_work_and_no_stack(shape):
    assert calls_made(GROWING[shape](1200)) < 12.5 * calls_made(GROWING[shape](100))


def test_plain_text_is_not_scanned():
    with cProfile.Profile() as profile:
        preprocess(File("<wgsl>", "a /* b */ " * 10_000), folder=None, defines=None, include=())
    assert sum(entry.callcount for entry in profile.getstats()) < 50


@pytest.mark.parametrize("unit", [" ", "1", "é", "1e+", "\\ ", '"a'])
def test_long_lines_do_not_backtrack(unit):
    """Work inside a regular expression cannot be counted."""
    started = time.process_time()
    line = unit * (10**6 if len(unit) == 1 else 5000)
    with suppress(ShaderError):
        run(f"{line}\n#if {line}")
    assert time.process_time() - started < 5


RUNAWAYS = {
    "doubling": (chain("#define A{this} A{next} A{next}\n", 60), "A0", "250,000 tokens"),
    "arguments": ("#define D(x) x x\n", "D(" * 60 + "1" + ")" * 60, "250,000 tokens"),
    "joins": ("#define J(x) x##x\n#define D(x) J(x)\n", "D(" * 60 + "a" + ")" * 60, "4,194,304 characters"),
    "long names": (f"#define A {'a' * 10**5}\n#define B {'A ' * 50}\n", "B", "4,194,304 characters"),
    "nesting": ("#define F(x) x\n" + chain("#define A{this} F(A{next})\n", 300), "A0", f"{MAX_NESTING}"),
}


@pytest.mark.parametrize("shape", RUNAWAYS)
def test_runaway_macros(shape):
    definitions, use, limit = RUNAWAYS[shape]
    with pytest.raises(ShaderError, match=f"<wgsl>:{definitions.count(chr(10)) + 1}:3: .*limit of {limit}"):
        run(f"{definitions}  {use}")


@pytest.mark.parametrize(
    ("files", "text", "message"),
    [
        (40, '#include "{next}"\n' * 2, "included more often than the limit of 10,000"),
        (40, " " * 10_000 + '#include "{next}"\n' * 2, "over the limit of 4,194,304 characters"),
        (300, '#include "{next}"', f"includes nest deeper than the limit of {MAX_NESTING}"),
    ],
    ids=["many", "large", "deep"],
)
def test_runaway_includes(tmp_path, files, text, message):
    for index in range(files):
        (tmp_path / str(index)).write_text(text.format(next=index + 1))
    (tmp_path / str(files)).touch()
    with pytest.raises(ShaderError, match=message):
        run('#include "0"', tmp_path)


def test_the_limit_on_size(tmp_path):
    with pytest.raises(ShaderError, match="4,194,305 characters, over the limit of 4,194,304"):
        run("#" * (MAX_SOURCE_CHARACTERS + 1))
    with open(tmp_path / "huge.wgsl", "wb") as file:
        file.truncate(5 * MAX_SOURCE_CHARACTERS)
    with pytest.raises(ShaderError, match="<wgsl>:1:9: the included files are over the limit"):
        run("#import huge", tmp_path)
