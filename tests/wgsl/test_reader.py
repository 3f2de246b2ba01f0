"""Legal WGSL that trips a simple reader."""

import dataclasses

import pytest

from taskgraph.wgsl import read_interface
from tests.wgsl.shaders import MAIN, REDUCTION, SMALL, code_of, with_body

X = "@group(0) @binding(0) var<storage, read_write> x: array<u32>;"


def summary(binding):
    return binding.group, binding.binding, binding.space, binding.writes, binding.used, str(binding.type)


def test_a_shader_with_most_of_the_grammar():
    interface = read_interface(REDUCTION)
    assert (interface.entry_point, interface.workgroup_size) == ("main", (32, 1, 1))
    assert [(name, *summary(binding)) for name, binding in interface.bindings.items()] == [
        ("input", 0, 0, "storage", False, True, "array<vec4<f32>>"),
        ("totals", 0, 1, "storage", True, True, "Totals"),
        ("params", 1, 0, "uniform", False, True, "Params"),
        ("picture", 1, 1, "handle", False, False, "texture_2d<f32>"),
    ]
    assert [binding.min_size for binding in interface.bindings.values()] == [16, 12, 64, 0]
    head = REDUCTION[: REDUCTION.index("struct Totals")]  # other mends change what follows
    assert code_of(interface).startswith(head.replace("var<uniform>", "var<storage>"))  # it holds a mat2x2
    assert interface.features == {"shader-f16"}
    assert (interface.workgroup_bytes, interface.private_bytes) == (256, 32)


def test_an_immediate_has_no_slot():
    assert summary(read_interface(SMALL).bindings["m"]) == (
        None,
        None,
        "immediate",
        False,
        True,
        "mat2x2<f32>",
    )


def test_the_records_are_frozen():
    interface = read_interface(SMALL)
    with pytest.raises(dataclasses.FrozenInstanceError, match="entry_point"):
        interface.entry_point = "other"
    with pytest.raises(dataclasses.FrozenInstanceError, match="used"):
        interface.bindings["p"].used = False


@pytest.mark.parametrize(
    "declaration",
    [
        "@group(2)\n@binding(3)\nvar\n<\nstorage\n>\nx\n:\narray\n<\nvec2\n<f32>\n>\n;",
        "@group(2)\r\n@binding(3) // one\r\nvar<storage> x: array<vec2f>;\r\n",
        "// ends at a lone CR\r@group(2) @binding(3) var<storage> x: array<vec2f>;",
        "@binding(3) @group(2) var<storage, read> x: array<vec2<f32>>;",
        "// /* opens nothing\n@group(2) @binding(3) var<storage> x: array<vec2f>; // */\n",
        "/* /* */ @group(9) // */ @group(2) @binding(3) var<storage> x: array<vec2f>;",
        "@group(2) @binding(3) var<storage> x: A; alias A = array<B>; alias B = vec2<C>; alias C = f32;",
        "@group(0x2u) @binding(3i,) var<storage,read,> x: array<vec2f,>;;",
        "@group(G) @binding(G + 1) var<storage> x: array<vec2f>; const G = 1 << 1;",
        "@group(größe) @binding(नमस्ते) var<storage> x: array<vec2f>; const größe = 2; const नमस्ते = 3;",
        "@ group (2) @binding(3) @from_the_future(1, a) var<storage> x: array<vec2f>;",
        "\ufeff@group(2) @binding(3) var<storage> x: array<vec2f>;",
        "enable from_the_future; @group(2) @binding(3) var<storage> x: array<vec2f>; const c = later(1);",
        "@group(2) @binding(3) var<storage> x: array<u32>; alias u32 = vec2f;",
    ],
)
def test_spellings_of_one_binding(declaration):
    bindings = read_interface(with_body("_ = x[0];", declaration)).bindings
    assert list(bindings) == ["x"]
    assert summary(bindings["x"]) == (2, 3, "storage", False, True, "array<vec2<f32>>")


@pytest.mark.parametrize(
    ("body", "helpers", "used"),
    [
        ("", "", False),
        ("// x[0] = 1;\n", "", False),
        ("_ = &x;", "", True),
        ("if false { x[0]++; }", "", True),
        ("a();", "fn a() { b(); } fn b() { x[0] = 1; }", True),
        ("", "fn a() { x[0] = 1; }", False),
        ("let a = 1; _ = a;", "fn a() { x[0] = 1; }", False),
        ("var x = 1; x++;", "", False),
        ("let x = x[0];", "", True),
        ("{ let x = 1; } x[0] = 1;", "", True),
        ("let x = 1; { let x = x; } _ = x;", "", False),
        ("for (var x = 0; x < 2; x++) { _ = x; }", "", False),
        ("for (var x = 0; x < 2; x++) {} x[0] = 1;", "", True),
        ("for (;; x[0]++) { let x = 1; }", "", True),
        ("loop { let x = 1; continuing { break if x == 1; } }", "", False),
        ("switch 1 { case 1 { let x = 1; } default { x[0] = 1; } }", "", True),
        ("a(1);", "fn a(x: u32) { _ = x; }", False),
        ("a(1); b();", "fn a(x: u32) {} fn b() { x[0] = 1; }", True),
        ("_ = vec2(1).x; _ = S().x;", "struct S { x: u32 }", False),
    ],
)
def test_use_follows_scopes_and_helpers(body, helpers, used):
    assert read_interface(with_body(body, X + helpers)).bindings["x"].used is used


def test_the_argument_of_builtin_is_not_a_variable():
    source = """@group(0) @binding(0) var<uniform> num_workgroups: vec3u;
        @compute @workgroup_size(1) fn main(@builtin(num_workgroups) n: vec3u) {}"""
    assert read_interface(source).bindings["num_workgroups"].used is False


@pytest.mark.parametrize(("entry", "size", "used"), [("up", (2, 1, 1), ["a"]), ("down", (3, 4, 5), ["b"])])
def test_entry_points_may_share_a_slot(entry, size, used):
    source = """@group(0) @binding(0) var<uniform> a: f32; @group(0) @binding(0) var<uniform> b: u32;
        @compute @workgroup_size(2) fn up() { _ = a; }
        @workgroup_size(3, 4, 5) @compute fn down() { _ = b; }"""
    interface = read_interface(source, entry_point=entry)
    assert (interface.entry_point, interface.workgroup_size) == (entry, size)
    assert [name for name, binding in interface.bindings.items() if binding.used] == used


def test_the_only_compute_entry_point_may_have_any_name():
    assert read_interface("@fragment fn main() {} @compute @workgroup_size(1) fn go() {}").entry_point == "go"


@pytest.mark.parametrize(
    ("constants", "size", "for_wgpu"),
    [
        ({"depth": 1}, (8, 16, 1), {"depth": 1.0}),
        ({"depth": 2.0, "width": 3}, (3, 6, 2), {"depth": 2.0, "17": 3.0}),
        ({"depth": 1, "17": 5, "height": 7}, (5, 7, 1), {"depth": 1.0, "17": 5.0, "height": 7.0}),
        ({"depth": 1, 17: 5, "tall": False}, (5, 5, 1), {"depth": 1.0, "17": 5.0, "tall": 0.0}),
    ],
)
def test_overrides(constants, size, for_wgpu):
    source = """override height = width * select(1u, 2u, tall); @id(16 + 1) override width = 8u;
        override tall = true; override depth: u32; override never_used: f32;
        @compute @workgroup_size(width, height, depth) fn main() {}"""
    interface = read_interface(source, constants=constants)
    assert (interface.workgroup_size, interface.constants) == (size, for_wgpu)


def test_workgroup_memory_counts_what_is_reached_in_units_of_16_bytes():
    declarations = """override n = 3; var<workgroup> a: array<vec3f, n>; var<workgroup> b: bool;
        var<workgroup> unused: array<f32, 1000>; fn helper() { b = true; }"""
    source = with_body("a[0].x = 1; helper(); helper();", declarations)
    assert read_interface(source).workgroup_bytes == 48 + 16
    assert read_interface(source, constants={"n": 100}).workgroup_bytes == 1600 + 16


@pytest.mark.parametrize(
    ("body", "size"),
    [
        ("let a = array<f32, 100>();", 0),
        ("var a: array<f32, 100>;", 400),
        ("const n = 5; { const n = n * 2; var a: array<vec3f, n>; }", 160),
        ("var a = array<vec2f, 10>(); var b = a; var c = a[x[0]];", 168),
        ("var a = array(x[0], x[1], unknown());", 12),
        ("var a = TABLE;", 12),
        ("var a = make().m; var b = a * vec4f();", 400 + 64 + 16),
        ("var a = vec4(x[0]).xy * 2; var b = length(vec4f(1));", 12),
        ("hidden[0] = 1;", 32),
    ],
)
def test_private_memory(body, size):
    declarations = """const TABLE = array(1, 2, 3); struct S { m: mat4x4f }
        var<private> hidden: array<u32, 8>;
        fn make() -> S { var scratch: array<u32, 100>; return S(); }"""
    assert read_interface(with_body(body, X + declarations)).private_bytes == size


def test_a_users_own_names_need_no_features():
    source = "alias f64 = f32; fn subgroupAdd() {} const hex = 0x1f;" + with_body(
        "var a: f64; subgroupAdd();"
    )
    assert read_interface(source).features == frozenset()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("enable\nsubgroups;", " "),
        ("enable subgroups, f16;", "enable   f16;"),
        ("enable f16, subgroups;", "enable f16,  ;"),
        ("fn f() { @diagnostic(off, a) {} }", "fn f() {   {} }"),
        ("/* \0\ud800 */", "/*    */"),
        ("\ufeff", ""),
    ],
)
def test_what_naga_refuses_is_removed(before, after):
    assert code_of(read_interface(before + MAIN)) == after + MAIN
