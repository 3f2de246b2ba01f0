"""What the preprocessor gives. The expected tokens are those of the C standard's rules."""

import re
from pathlib import Path

import numpy as np
import pytest

from taskgraph.errors import ShaderError, UsageError
from taskgraph.wgsl.preprocess import dialect_hint, preprocess
from taskgraph.wgsl.source import File, Source
from taskgraph.wgsl.tokens import tokenize


def run(text, defines=None, include=()):
    return preprocess(File("<wgsl>", text), folder=None, defines=defines, include=include)


def words(text):
    """Blanks do not matter, unless they change the tokens."""
    return [token.text for token in tokenize(Source.of(text, "<wgsl>"))]


def load(folder, files, defines=None, include=()):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    main = File(str(folder / "main.wgsl"), files["main.wgsl"])
    return preprocess(main, folder=folder, defines=defines, include=include)


def place(source, word):
    file, offset = source.locate(source.text.index(word))
    return Path(file.place(offset)).name


@pytest.mark.parametrize(
    "text",
    [
        "",
        "fn main() {}\r\n",
        "// #error no\n/* /* */\n#error no\n*/ a",
        "// N \\\nb /* N /* N */ N */",
        "1e5 0x1p3f 1u 1.0f 1.e5 .5f 0xf 1e-5f Né éN N1 _N",
    ],
)
@pytest.mark.parametrize("defines", [None, dict.fromkeys(["N", "e5", "p3f", "u", "f", "x1p3f", "xf"], 7)])
def test_plain_wgsl_is_one_unchanged_piece(text, defines):
    assert [piece.text for piece in run(text, defines).pieces] == [text]


EXPANSIONS = {
    "#define A B\n#define B 2\nA\n#undef B\nA": "2 B",
    "#define A 1\n#define A 2\nA": "2",
    "#define A (x)\nA": "(x)",
    "#define A A + 1\nA": "A + 1",
    "#define A B\n#define B A\nA B": "A B",
    "#define A 1 // one\n#define B /* a\n /* b */ */ 2\nA + B": "1 + 2",
    "#define A 1 + \\\n 2 + \\ \r\n 3\r\nA": "1 + 2 + 3",
    "  \t# define A 1\n /* c */ #define B 2\n#\nA B": "1 2",
    "#define F() 1\nF() F F /* c */\n ()": "1 F 1",
    "#define F(a, b) b a\nF((1, 2), g(3, 4)) F(, 5) F(6, // )\n 7)": "g(3, 4) (1, 2) 5 7 6",
    "#define F(x) (x + 1)\nF(F(F(0)))": "(((0 + 1) + 1) + 1)",
    "#define F(x) x\n#define G F\nG(1) G F(G)(2)": "1 F F(2)",
    "#define F(x) [x]\n#define OPEN F(1\nOPEN + 2) 3": "[1 + 2] 3",
    "#define f(a) a*g\n#define g(a) f(a)\nf(2)(9)": "2*9*g",
    "#define F(x) x\n#define A F(A) 1\nF(A)": "A 1",
    "#define F(x) 1\n#define G(a, b) a\nF(G(1))": "1",
    "#define F(a, ...) a(__VA_ARGS__)\nF(g) F(g, 1, (2, 3))": "g() g(1, (2, 3))",
    "#define J(a, b) a##b\n#define K(a, b) J(a, b)\n#define N 4\nJ(vec, N) K(vec, N) K(N, u)": "vecN vec4 4u",
    "#define J(a, b, c) z a ## b ## c\nJ(,,) J(,x,) J(p q,,r s) J(,,y)": "z z x z p qr s z y",
    "#define AB 1\n#define C A ## B\nC": "1",
    "#define N -1\n-N 0xe+N": "- -1 0xe + -1",
    "#define E\n+E+ a/E/b /E* <E= &E&": "+ + a / / b / * < = & &",
    "#define I(x) x\nI(a)I(b)c I(1)u I(1.)f I(1f).x I(.)5 I(-)>": "a b c 1 u 1. f 1f . x . 5 - >",
    "#define T vec4<f32>\nvar a: array<T>; var b: T= c;": "var a: array<vec4<f32>>; var b: vec4<f32> = c;",
    "#if 0\n#bad\n#if 1 +\n#error\n#else\na\n#endif\n $ # \n#elif 1\nb\n#elif 1/0\nc\n#else\nd\n#endif": "b",
    "#define A\n#ifndef A\na\n#elifdef B\nb\n#elifndef B\nc\n#endif // A": "c",
    "#if 0\n/*\n#endif\n*/\n#else\na\n#endif": "a",
}


@pytest.mark.parametrize("text", EXPANSIONS)
def test_expansion(text):
    assert words(run(text).text) == words(EXPANSIONS[text])


CONDITIONS = {
    "1 + 2 * 3 - 4 - 1": 2,
    "-7 / 2 * 10 + -7 % 2": -31,
    "1 << 4 >> 1 | 3 ^ 1 & 5": 10,
    "!0 + !5 + ~1 + - -3": 2,
    "0x10 + 010 + 4u + 2i + 1UL": 31,
    "(-1 < 0) + 2 * (-1 < 0u)": 1,
    "3 > 2 > 1": 0,
    "1 ? 2 : 0 ? 3 : 4": 2,
    "1 ? 0 ? 5 : 6 : 7": 6,
    "(0 && 1 / 0) + (2 || 1 % 0) + (1 ? 5 : 1 / 0)": 6,
    "defined N + defined(N) + defined(M) + HAS_N": 3,
    "TWICE(N) + unknown + true + false": 9,
    "0xffffffffffffffff + 2": 1,
    "1 << 9999999999": 0,
}


@pytest.mark.parametrize("condition", CONDITIONS)
def test_conditions(condition):
    macros = "#define N 4\n#define TWICE(x) (2 * x)\n#define HAS_N defined(N)\n"
    for value, wanted in [(CONDITIONS[condition], "yes"), (CONDITIONS[condition] + 1, "no")]:
        text = f"{macros}#if ({condition}) == {value}\nyes\n#else\nno\n#endif"
        assert run(text).text.strip() == wanted


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (True, "1"),
        (np.True_, "1"),
        (False, "A"),
        (np.False_, "A"),
        (0, "0"),
        (np.uint64(2**63), "9223372036854775808"),
        (-2.0, "-2.0"),
        (1e-7, "1e-07"),
        (np.float32(0.5), "0.5"),
        (re.IGNORECASE, "2"),
        ("", ""),
        ("array<f32, 4> // four", "array<f32, 4>"),
        ("a;\nb;", "a; b;"),
    ],
)
def test_values_of_defines(value, text):
    assert run("[A]", {"A": value}).text == f"[{text}]"


def test_defines_outrank_the_shaders_own_until_undefined():
    assert run("#define N 1\nN\n#undef N\n#define N 2\nN", {"N": 64}).text.split() == ["64", "2"]


@pytest.mark.parametrize(
    "defines",
    [["A"], "A", {1: 1}, *({name: 1} for name in ["", "1a", "a b", "F(x)", "defined", "→"])]
    + [{"A": value} for value in [None, b"a", [1], 1j, np.ones(1), np.nan, np.inf, 2**64, "/*", "#if"]],
    ids=repr,
)
def test_bad_defines(defines):
    with pytest.raises(UsageError, match="defines") as caught:
        run("", defines)
    assert type(caught.value) is UsageError


@pytest.mark.parametrize("include", [1, b"a", [None], [["a"]]])
def test_bad_folders(include):
    with pytest.raises(UsageError, match="include= takes folders"):
        run("", include=include)


def test_the_order_of_search(tmp_path):
    files = {"main.wgsl": '#include "a.wgsl"\n#import b\n#import c', "a.wgsl": "a // no line break"}
    files |= {"x/a.wgsl": "xa", "x/b.wgsl": "xb", "y/b.wgsl": "yb", "y/c.wgsl": "#import d"}
    files |= {"d.wgsl": "d", "x/d.wgsl": "xd", "y/d.wgsl": "yd"}
    source = load(tmp_path, files, include=[tmp_path / "x", str(tmp_path / "y")])
    assert words(source.text) == words("a xb yd")
    for include in (tmp_path / "x", str(tmp_path / "x")):
        assert run("#import b", include=include).text == "xb"


def test_what_is_included_once(tmp_path):
    main = '#include "a.wgsl"\n#include "a.wgsl"\n#import a\n#import b\n#import b\n#import link\n'
    main += '#include "x/c.wgsl"\n#include "x//../x/c.wgsl"'
    (tmp_path / "link.wgsl").symlink_to("b.wgsl")
    files = {"main.wgsl": main, "a.wgsl": "a", "b.wgsl": "b", "x/c.wgsl": "#pragma once\nc"}
    assert load(tmp_path, files).text.split() == ["a", "a", "b", "c"]


@pytest.mark.parametrize(
    "form",
    [
        "#import OTHER\nSELF",
        '#pragma once\n#include "OTHER.wgsl"\nSELF',
        '#ifndef G_SELF\n#define G_SELF\n#include "OTHER.wgsl"\nSELF\n#endif',
    ],
)
def test_cycles_that_end(tmp_path, form):
    pairs = [("main", "a"), ("a", "main")]
    files = {f"{this}.wgsl": form.replace("SELF", this).replace("OTHER", other) for this, other in pairs}
    assert load(tmp_path, files).text.split() == ["a", "main"]


@pytest.mark.parametrize("change", ["", "#define A\n", "#define A\n#undef A\n"])
def test_cycles_that_do_not_end(tmp_path, change):
    files = {"main.wgsl": "#import a", "a.wgsl": "#import b", "b.wgsl": '#include "c.wgsl"'}
    files |= {"c.wgsl": change + '#include "d.wgsl"', "d.wgsl": '#include "c.wgsl"'}
    with pytest.raises(ShaderError, match=r"[cd]\.wgsl:\d:1: .*cycle: \S*([cd]\.wgsl) -> \S* -> \S*\1;"):
        load(tmp_path, files)


def test_places(tmp_path):
    main = "\ufeff#import a\r\n  F(first,\r\n    N + second) after\r\n#if 0\r\n#endif\r\n last"
    inner = "\ufeff#define F(a, b) made(b, a)\r\n#define N 123456\r\n  N inner"
    source = load(tmp_path, {"main.wgsl": main, "a.wgsl": inner})
    places = {"123456": "a.wgsl:3:3", "inner": "a.wgsl:3:5", "made": "main.wgsl:2:3"}
    places |= {"first": "main.wgsl:2:5", "123456 +": "main.wgsl:3:5", "second": "main.wgsl:3:9"}
    places |= {"after": "main.wgsl:3:17", "last": "main.wgsl:6:2"}
    assert {word: place(source, word) for word in places} == places


def test_runs_are_long():
    source = run("#define F(x) g(x, 1 + 2)\nlet a = F(b + c * d) + e;\nlet f = 1;")
    texts = ["\nlet a = ", "g(", "b + c * d", ", 1 + 2)", " + e;\nlet f = 1;"]
    assert [piece.text for piece in source.pieces] == texts


ERRORS = {
    "a\n  #error T must be set": "2:3: #error T must be set",
    "#if 1\n #ifdef A": "2:2: this #ifdef has no #endif",
    "#endif": "1:1: this #endif has no #if",
    "#if 1\n#else\n#elif 1\n#endif": "3:1: #elif cannot follow #else",
    "#if 0\n#else ifdef A\n#endif": "2:7: #else takes no condition",
    "#if 0\n#elseif 1\n#endif": "2:1: '#elseif 1' is not supported",
    "#ifdef A || B": "1:10: #ifdef takes one name",
    "#define": "1:8: #define needs the name",
    "#define F(a, a)": "1:14: the macro already has a parameter 'a'",
    "#define F(a,": "1:13: expected the name of a parameter",
    "#define F(a b)": "1:13: expected ',' or ')'",
    "#define F(a) #a": "1:14: '#' is not supported",
    "#define F(a) a ##": "1:16: ## needs a token",
    "#define F(a) a ## +\n F(b)": "2:2: ## in macro 'F' gives 'b+'",
    "#define F(a) a\n F(array<u32, 2>)": "2:2: macro 'F' takes 1 argument, not 2; a comma inside <>",
    "#define F(a) a\n#define G F(1, 2)\nx G": "3:3: macro 'F' takes 1 argument, not 2",
    "#define F(a) a\n F(1\n#undef F\n)": "2:2: the arguments of macro 'F' need a ')'",
    "#if": "1:4: expected an integer",
    "#if 1.5": "1:5: expected an integer",
    "#if " + "9" * 5000: "1:5: expected an integer",
    "#if (1": "1:7: expected ')'",
    "#if 1)": "1:6: expected an operator",
    "#if 1 ? 2": "1:10: expected ':'",
    "#if A = 1": "1:7: expected an operator",
    "#if defined(": "1:13: expected a name after 'defined'",
    "#define Z (1 / 0)\n#if 1 + \\\n Z": "3:2: the condition divides by zero",
    "#if 1 << -1": "1:7: the condition shifts by a negative",
    "#define A /*": "1:11: this comment is never closed",
    "#import a": "1:9: cannot find 'a.wgsl': a shader given as text has no folder",
    "a #define B": "1:3: unexpected character '#': a directive must start its line",
    "let a = #{N};": "1:9: unexpected character '#'",
    "#{N}": "1:1: unexpected character '#'",
}


@pytest.mark.parametrize("text", ERRORS, ids=lambda text: text[:40])
def test_errors(text):
    with pytest.raises(ShaderError, match="^" + re.escape(f"<wgsl>:{ERRORS[text]}")):
        run(text)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.wgsl", r"main.wgsl:2:10: cannot find 'missing.wgsl' in .*absent \(not a folder\)"),
        ("x" * 5000, "main.wgsl:2:10: cannot find"),
        ("a\0", "main.wgsl:2:10: cannot find"),
        ("folder", "main.wgsl:2:10: cannot include .*folder: it is not a regular file"),
        ("latin.wgsl", "main.wgsl:2:10: cannot read .*latin.wgsl as UTF-8"),
        ("folder/open.wgsl", "open.wgsl:1:1: this #if has no #endif"),
        ("comment.wgsl", "comment.wgsl:1:3: this comment is never closed"),
    ],
    ids=lambda text: text[:20],
)
def test_errors_of_includes(tmp_path, name, message):
    files = {"main.wgsl": f'#if 1\n#include "{name}"\n#endif', "latin.wgsl": b"\xe9"}
    files |= {"folder/open.wgsl": "#if 1", "comment.wgsl": "a /*"}
    with pytest.raises(ShaderError, match=message):
        load(tmp_path, files, include=tmp_path / "absent")


@pytest.mark.parametrize(
    "line",
    [
        "#import a::b",
        "#import a::{b, c}",
        '#import "x" as y',
        "#import a as b",
        "#import",
        "#include <a>",
        "#define_import_path a::b",
        "#pragma unroll",
        "#version 450",
    ],
)
def test_other_directives_are_told_what_is_supported(line):
    with pytest.raises(ShaderError, match=r'not supported; the directives are #include "name.wgsl", #import'):
        run(line)


def hint(marked):
    """A ^ stands before the character at which the parser stops."""
    return dialect_hint(marked.replace("^", ""), marked.index("^"))


@pytest.mark.parametrize(
    "marked",
    [
        "@workgroup_size(^{size})",
        "@workgroup_size(^{{ size }})",
        "let a = ^${n};",
        "let a = ^$n;",
        "var a: array^<f32, {N}>;",
        "var a: array^<vec4<{{T}}>>;",
        "fn f() { {body^} }",
        "fn f() { {{body^}} }",
        "fn f() { {^% if a %} }",
    ],
)
def test_hints_for_templates(marked):
    assert "defines=" in hint(marked)


@pytest.mark.parametrize(
    "marked", ["^import a::b;", 'a;\n import {b} from ^"c";', "let a = package^::b();", "@^if(a) fn f() {}"]
)
def test_hints_for_wesl(marked):
    assert "#import name" in hint(marked)


@pytest.mark.parametrize(
    "marked",
    [
        "^",
        "let a = 1 ^}",
        "let a = ^$;",
        "let a = ^{1};",
        "if a {b^}",
        "struct S {a^}",
        "loop { {break^} }",
        "let a = ^; // {b}",
        "// import a::b;\n^)",
        "let ^import = 1;",
        "var a:^:f32;",
    ],
)
def test_no_hint_for_ordinary_mistakes(marked):
    assert hint(marked) is None
