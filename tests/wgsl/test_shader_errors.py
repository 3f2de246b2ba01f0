"""Each mistake in a shader or its constants raises, and says where and what."""

import re

import numpy as np
import pytest

from taskgraph.errors import ShaderError, UsageError
from taskgraph.wgsl import read_interface
from tests.wgsl.shaders import MAIN, with_body

SLOT = "@group(0) @binding(0)"


def refused(message):
    return pytest.raises(ShaderError, match=re.escape(message))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_syntax_error_has_file_line_column_and_caret(newline):
    source = newline.join(["\ufeff// é", "fn main() {", "\tlet é = 1 +;", "}"])
    with pytest.raises(ShaderError) as caught:
        read_interface(source, filename="blur.wgsl")
    assert str(caught.value) == (
        "blur.wgsl:3:13: expected an expression, found ';'\n    \tlet é = 1 +;\n    \t           ^"
    )


def test_a_long_line_is_cut_around_the_caret():
    with pytest.raises(ShaderError) as caught:
        read_interface(" " * 5000 + "$" + " " * 5000)
    place, line, caret = str(caught.value).split("\n")
    assert place == "<wgsl>:1:5001: unexpected character '$'"
    assert line.index("$") == caret.index("^") < len(line) < 250


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("let a = 1", "expected ';', found '}'"),
        ("let a;", "expected '=', found ';'"),
        ("var a;", "expected ':' or '='"),
        ("var loop = 1;", "expected a name, found 'loop'"),
        ("var a: = 1;", "expected a type"),
        ("var a: array<>;", "expected a template argument"),
        ("f(1 2);", "expected ',' or ')', found '2'"),
        ("a + 1;", "expected an assignment or a call, found '+'"),
        ("1 = a;", "expected a statement"),
        ("if a return;", "expected '{', found 'return'"),
        ("for (;) {}", "expected an expression"),
        ("switch a { let }", "expected 'case', 'default' or '}'"),
        ("loop { continuing {} a = 1; }", "expected '}', found 'a'"),
        ("loop { break if a; }", "expected ';', found 'if'"),
        ("let a = b ? 1 : 2;", "unexpected character '?'"),
        ("let a = 2 \u00d7 3;", "unexpected character '\u00d7'"),
        ("let a = 007;", "'007' is not a valid number"),
        ("let a = 1.0u;", "'1.0u' is not a valid number"),
        ("{", "expected '}', found the end of the shader"),
        ("/* /* */", "2:41: this comment is never closed"),
    ],
)
def test_syntax_errors_in_a_body(body, message):
    with refused(message):
        read_interface(with_body(body))


@pytest.mark.parametrize(
    ("declarations", "message"),
    [
        ("let a = 1;", "expected a declaration"),
        ("const a = 1; #include <a>", "unexpected character '#'"),
        ("struct S { a: f32; }", "expected ',' or '}', found ';'"),
        ("const a = 1; enable f16;", "'enable' must precede all declarations"),
        ("enable;", "expected the name of an extension"),
        ("@1 fn f() {}", "expected the name of an attribute"),
        ("const a = 1; fn a() {}", "1:17: 'a' is declared twice"),
        ("@group() var<storage> x: f32;", "'x' needs @group with one number"),
        ("@binding(0, 1) var<storage> x: f32;", "'x' needs @binding with one number"),
        ("@group(-1) @binding(0) var<storage> x: f32;", "the @group of 'x': expected an integer from 0"),
        (f"{SLOT} var x: f32;", "'x' needs an address space"),
        (f"{SLOT} var<storage, write> x: f32;", "use read or read_write"),
        (f"{SLOT} var<uniform> x: vec2<bool>;", "'x' holds a bool"),
        (f"{SLOT} var<uniform> x: array<vec4f>;", "only `var<storage>` allows"),
        (f"{SLOT} var<storage> x: array<float>;", "the type of 'x': 'float' is not declared"),
        (f"{SLOT} var<storage> x: vec3;", "'vec3' needs template arguments"),
        (f"{SLOT} var<storage> x: vec3<f32, 2>;", "'vec3' does not make a type"),
        (f"{SLOT} var<storage> x: c; const c = 1;", "expected a type, found a value"),
        (f"{SLOT} var<storage> x: array<f32, 0>;", "at least one element, not 0"),
        (f"{SLOT} var<storage> x: array<array<f32>>;", "array<f32> is runtime-sized"),
        (f"{SLOT} var<storage> x: S; struct S {{ a: array<f32>, b: f32 }}", "array<f32> is runtime-sized"),
        (f"{SLOT} var<storage> x: S; struct S {{ a: f32, a: f32 }}", "a different name for each"),
        (f"{SLOT} var<storage> x: S; struct S {{ a: S }}", "'S' depends on itself"),
        (f"{SLOT} var<storage> x: S; struct S {{ @align(12) a: f32 }}", "@align(12) is not a power of two"),
        (f"{SLOT} var<storage> x: S; struct S {{ @size(8) a: vec3f }}", "an integer from 12"),
    ],
)
def test_bad_declarations(declarations, message):
    with refused(message):
        read_interface(declarations + MAIN)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ("", "'main' needs @workgroup_size with one to three sizes"),
        ("1, 1, 1, 1", "one to three sizes"),
        ("0", "the workgroup size: expected an integer from 1 to 4294967295, found 0"),
        ("2.0", "expected an integer, found abstract-float"),
        ("SIZE", "'SIZE' is not declared"),
        ("broken + 1", "1:18: cannot work out the workgroup size: division by zero"),
        ("variable", "'variable' is not a `const` or an `override`"),
        ("a", "'a' depends on itself"),
        ("1u << 32", "cannot shift u32 by 32 bits"),
        ("vec2(1)[2]", "has no element 2"),
        ("min(1)", "'min' is not defined for these operands"),
        ("4294967296u", "4294967296u does not fit u32"),
    ],
)
def test_bad_workgroup_sizes(size, message):
    declarations = "const broken = 1 / 0; var<private> variable = 1; const a = b; const b = a;"
    with refused(message):
        read_interface(f"{declarations} @compute @workgroup_size({size}) fn main() {{}}")


@pytest.mark.parametrize(
    ("source", "entry_point", "message"),
    [
        ("", None, "<wgsl>: the shader has no compute entry point; put `@compute"),
        ("@fragment fn main() {}", "main", "has no compute entry point"),
        (MAIN + MAIN.replace("main", "b"), None, "entry points ('main', 'b'); choose one with entry_point="),
        (MAIN + "fn helper() {}", "helper", "no compute entry point 'helper'; it has 'main'"),
    ],
)
def test_entry_point_errors(source, entry_point, message):
    with refused(message):
        read_interface(source, entry_point=entry_point)


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({}, "override 'n' has no default; pass constants={'n': ...}"),
        ({"m": 1}, "no override 'm'; its overrides are ['n', 'k', 'on']"),
        ({"c": 1}, "'c' is a `const`, and constants= sets only an `override`"),
        ({"n": 1, 4: 1}, "given both by name and by id"),
        ({"n": -1}, "override 'n': -1 is out of range for u32"),
        ({"n": 2**32}, "4294967296 is out of range for u32"),
        ({"n": 1.5}, "1.5 is not a whole number"),
        ({"n": "1"}, "u32 needs a real number, not '1'"),
        ({"n": 1, "k": 1e39}, "1e+39 overflows f32"),
        ({"n": 1, "k": np.nan}, "nan is not allowed in a constant"),
        ({"n": 1, "on": 2}, "bool needs True or False, not 2"),
    ],
)
def test_bad_constants(constants, message):
    declarations = "@id(4) override n: u32; override k = 1.0; override on = true; const c = 1;"
    with refused(message):
        read_interface(with_body("f();", declarations + "fn f() { _ = n; }"), constants=constants)


def test_two_used_variables_on_one_slot():
    with refused("uses 'a' and 'b', both at @group(0) @binding(0); give each its own slot"):
        read_interface(with_body("_ = a + b;", f"{SLOT} var<uniform> a: f32; {SLOT} var<uniform> b: f32;"))


def test_two_used_immediates():
    with refused("uses 'a' and 'b', both immediates; put them in one struct"):
        read_interface(with_body("_ = a + b;", "var<immediate> a: f32; var<immediate> b: f32;"))


@pytest.mark.parametrize(
    ("keyword", "type"),
    [
        ("var", "sampler"),
        ("var", "texture_storage_2d<rgba8unorm, write>"),
        ("var", "binding_array<texture_2d<f32>, 4>"),
        ("var<storage>", "binding_array<array<f32>, 4>"),
    ],
)
def test_a_used_handle(keyword, type):
    with refused(f"'t' is a {type}, and kernels take buffers only"):
        read_interface(with_body("f();", f"{SLOT} {keyword} t: {type}; fn f() {{ _ = t; }}"))


def test_arguments_of_the_wrong_type():
    with pytest.raises(UsageError, match="a shader is WGSL text, not bytes"):
        read_interface(MAIN.encode())
    with pytest.raises(UsageError, match="constants= takes a dict"):
        read_interface(MAIN, constants=[1])
