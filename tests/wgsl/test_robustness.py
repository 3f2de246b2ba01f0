"""Whatever the text, only TaskGraphError escapes, and the work is linear in its length."""

import cProfile
import random
import re
import sys
import time
from typing import get_args

import numpy as np
import pytest

from taskgraph.errors import ShaderError, TaskGraphError
from taskgraph.wgsl import read_interface
from taskgraph.wgsl.limits import MAX_NESTING, MAX_SOURCE_CHARACTERS, MAX_TYPE_DEPTH
from taskgraph.wgsl.mends import Trait, mend
from taskgraph.wgsl.parse_module import parse
from tests.wgsl.mend_cases import CASES
from tests.wgsl.shaders import MAIN, REDUCTION, SMALL, binding_of, with_body

WORD = re.compile(r"\s*(?:\w+|\S)")
ODDITIES = [
    "\0",
    "/*",
    "*/",
    "//",
    "<",
    ">>=",
    "é",
    "\ud800",
    "0",
    "-1",
    "1e999",
    "9" * 30,
    "true",
    "bool",
    "1.5",
]


def mutate(rng, source):
    words = WORD.findall(source)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(words))
        # Swapping like for like mostly keeps the syntax, and so reaches the evaluator.
        alike = rng.choice([word for word in words if word[-1].isalnum() == words[at][-1].isalnum()])
        choices = [[], [alike], [alike], [alike], [words[at], rng.choice(words)], [rng.choice(ODDITIES)]]
        words[at : at + 1] = rng.choice(choices)
    return "".join(words[: rng.randrange(len(words))] if rng.random() < 0.05 else words)


def mend_in_every_way(interface):
    """What comes out must still parse, and every place in it must lead back to the user's text."""
    try:
        code = mend(interface, frozenset(get_args(Trait)), checked=True, folded=True)
    except ShaderError as error:
        assert not re.search(r": (expected|unexpected) ", str(error)), "a mend broke the syntax"
        return None
    assert code.entry_point in parse(code.source).declarations
    assert all(
        each.file.name == "<wgsl>" and each.offset <= len(each.file.text) for each in code.source.pieces
    )
    return code


def exercise(source):
    try:
        interface = read_interface(source)
    except TaskGraphError as error:
        assert str(error).startswith("<wgsl>:")
        return False
    assert min(interface.workgroup_size) >= 1
    mend_in_every_way(interface)
    for binding in interface.bindings.values():
        if 0 < binding.min_size < 10_000 and not binding.type.runtime_sized:
            zeros = np.zeros(binding.min_size // binding.dtype.itemsize, binding.dtype)
            binding.check(zeros.dtype, zeros.shape)
    return True


def test_mutated_shaders_that_need_a_mend():
    rng = random.Random(2)
    sources = [case.source for name, case in CASES.items() if name != "deep_expression"] * 30
    assert sum(exercise(mutate(rng, source)) for source in sources) > 0.05 * len(sources)


@pytest.mark.parametrize(("source", "rounds"), [(REDUCTION, 300), (SMALL, 1500)], ids=["reduction", "small"])
def test_mutated_shaders(source, rounds):
    rng = random.Random(1)
    accepted = sum(exercise(mutate(rng, source)) for _ in range(rounds))
    assert 0.02 * rounds < accepted < 0.9 * rounds


def sized(size, declarations=""):
    return f"{declarations} @compute @workgroup_size({size}) fn main() {{}}"


def chain(link, n):
    return "".join(link.format(this=index, next=index + 1) for index in range(n))


GROWING = {
    "operators": lambda n: sized("1" + "+0" * n),
    "prefixes": lambda n: sized("- - " * n + "1"),
    "swizzles": lambda n: sized("vec2(1)" + ".yx" * n + ".x"),
    "comparisons": lambda n: with_body("let a = 1; let b = " + "a < " * n + "a;"),
    "else if": lambda n: with_body("if true {}" + " else if true {}" * n),
    "shadowing": lambda n: with_body("var a = 1;" + "{ var a = a; }" * n),
    "locals": lambda n: with_body("var a0 = 1;" + chain("var a{next} = a{this};", n)),
    "constants": lambda n: sized("c0", chain("const c{this} = c{next} * c{next};", n) + f"const c{n} = 1;"),
    "overrides": lambda n: sized("c0", chain("override c{this} = c{next};", n) + f"override c{n} = 1;"),
    "aliases": lambda n: with_body(
        "var a: A0;", chain("alias A{this} = A{next}; alias B{this} = atomic<A0>;", n) + f"alias A{n} = u32;"
    ),
    "structs": lambda n: with_body("var a: S0;", chain("struct S{this} {{ a: S{next}, b: S{next} }}", n)),
    "calls": lambda n: with_body("f0();", chain("fn f{this}() {{ f{next}(); f{next}(); f0(); }}", n)),
    "table": lambda n: sized("t[0]" + "*t[1]" * n, f"const t: array<u32, {n}> = array({'1,' * n});"),
    "members": lambda n: sized(
        "1" + "+s.m0" * n, f"struct S {{ {chain('m{this}: u32,', n)} }} const s = S();"
    ),
    "bindings": lambda n: chain("@group(0) @binding({this}) var<uniform> u{this}: f32;", n) + MAIN,
    "comments": lambda n: "/*" * n + "*/" * n + MAIN,
}
GROWING_MENDS = {
    "unnumbered bindings": lambda n: chain("var<uniform> u{this}: f32;", n) + MAIN,
    "remainders": lambda n: with_body("var a = array(1, 2);" + "a[a[0] / a[1]] %= a[0] % 3;" * n),
    "shifts and vector divisions": lambda n: with_body(
        "var a = vec2u(1);" + "a <<= a >> (a / a); a %= a;" * n
    ),
    "shared booleans": lambda n: with_body(
        "let p0 = &w;" + chain("let p{next} = p{this}; p{next}[0] |= w[1];", n),
        "var<workgroup> w: array<bool, 2>;",
    ),
    "unused functions": lambda n: chain("fn f{this}(a: i32) -> i32 {{ return a % a; }}", n) + MAIN,
    "pointer lets": lambda n: with_body(
        "var a = array(1); let p0 = &a[0];" + chain("let p{next} = p{this}; f(p{next});", n),
        "fn f(p: ptr<function, i32>) {}",
    ),
    "pointer calls": lambda n: with_body(
        "var a = array(1); f0(&a[0]);",
        chain("fn f{this}(p: ptr<function, i32>) {{ f{next}(p); f{next}(p); }}", n),
    ),
    "constant lets": lambda n: with_body("let a0 = vec2(1);" + chain("let a{next} = a{this};", n)),
    "constant swizzles": lambda n: with_body("var a = vec3(vec2(1)" + ".yx" * n + ", 1);"),
    "wide constants": lambda n: with_body("var a = unknown(1li)" + " + 1li" * n + ";"),
    "loops": lambda n: with_body("loop { var a: i32; let b = a; continuing { break if b > 0; } }" * n),
    "workgroup variables": lambda n: with_body(
        chain("w{this} = 1;", n), chain("var<workgroup> w{this}: u32;", n)
    ),
}


def calls_made(source):
    with cProfile.Profile() as profile:
        interface = read_interface(source)
        mend_in_every_way(interface)
    assert interface.workgroup_size == (1, 1, 1)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("shape", GROWING)
def test_long_chains_take_linear_work_and_no_stack(shape):
    assert calls_made(GROWING[shape](1200)) < 12.5 * calls_made(GROWING[shape](100))


@pytest.mark.parametrize("shape", GROWING_MENDS)
def test_many_mends_take_linear_work(shape):
    assert calls_made(GROWING_MENDS[shape](240)) < 12.5 * calls_made(GROWING_MENDS[shape](20))


def test_mends_that_nest_take_no_stack():
    code = mend(read_interface(with_body("var a = 1; a = a" + " % a" * 1200 + ";")), frozenset())
    assert code.source.text.count("remainder(") == 1200 + 1


@pytest.mark.parametrize(
    "text",
    [
        "0x" + "f" * 10**6 + "z",
        "1" * 10**6 + "e",
        " " * 10**6 + "$",
        "/*" * 10**5,
        "0xe+" * 20_000,
        "é" * 10**5,
    ],
    ids=["hexadecimal", "decimal", "blanks", "comments", "exponents", "name"],
)
def test_long_tokens_do_not_backtrack(text):
    """Work inside a regular expression cannot be counted. Quadratic work here would take minutes."""
    started = time.process_time()
    with pytest.raises(ShaderError, match="<wgsl>:1:") as caught:
        read_interface(sized(text))
    assert time.process_time() - started < 5
    assert len(str(caught.value)) < 600


@pytest.mark.parametrize(
    "literal", ["9" * 5000, "0x" + "f" * 5000, "1e99999", "0x1p99999", "1 << 9999999999"]
)
def test_huge_literals_matter_only_where_needed(literal):
    assert read_interface(sized(1, f"const c = {literal};")).workgroup_size == (1, 1, 1)
    with pytest.raises(ShaderError, match=r"does not fit|cannot shift"):
        read_interface(sized("c", f"const c = {literal};"))


NESTED = {
    "parentheses": lambda n: sized("(" * n + "1" + ")" * n),
    "calls": lambda n: sized("abs(" * n + "1" + ")" * n),
    "templates": lambda n: "alias A = " + "array<" * n + "f32" + ", 1>" * n + ";" + MAIN,
    "ifs": lambda n: with_body("if true {" * n + "}" * n),
    "switches": lambda n: with_body("switch 1 { default {" * n + "}}" * n),
}


@pytest.mark.parametrize("shape", NESTED)
def test_the_limit_on_nesting(shape):
    assert read_interface(NESTED[shape](MAX_NESTING - 1)).workgroup_size == (1, 1, 1)
    with pytest.raises(ShaderError, match=f"nest deeper than the limit of {MAX_NESTING}"):
        read_interface(NESTED[shape](2000))


def test_a_caller_that_is_deep_in_its_own_stack():
    def descend(levels):
        return descend(levels - 1) if levels else read_interface(NESTED["ifs"](MAX_NESTING - 1))

    with pytest.raises(ShaderError, match="Python's recursion limit"):
        descend(sys.getrecursionlimit() - 300)


def test_the_limit_on_size():
    assert read_interface(MAIN.ljust(MAX_SOURCE_CHARACTERS)).entry_point == "main"
    with pytest.raises(ShaderError, match="4,194,305 characters, over the limit of 4,194,304"):
        read_interface("$" * (MAX_SOURCE_CHARACTERS + 1))


def test_the_limit_on_type_depth():
    def nested(depth):
        return binding_of("A0", chain("alias A{this} = array<A{next}, 1>;", depth) + f"alias A{depth} = f32;")

    assert nested(MAX_TYPE_DEPTH).dtype.shape == (1,) * (MAX_TYPE_DEPTH - 1)
    with pytest.raises(ShaderError, match=f"types nest deeper than the limit of {MAX_TYPE_DEPTH}"):
        nested(MAX_TYPE_DEPTH + 1)


def test_structs_that_double_at_each_level():
    def doubled(levels):
        structs = chain("struct S{this} {{ a: S{next}, b: S{next} }}", levels)
        return binding_of("S0", structs + f"struct S{levels} {{ a: f32, b: u32 }}")

    binding = doubled(27)
    binding.check(binding.dtype, ())
    assert binding.min_size == binding.dtype.itemsize == 2**30
    with pytest.raises(ShaderError, match="2,147,483,648 bytes, over the limit of 2,147,483,647"):
        doubled(40)


def test_a_huge_array_is_never_built():
    assert read_interface(sized("1 + array<u32, 500000000>()[499999999]")).workgroup_size == (1, 1, 1)


def test_pointer_arguments_that_double_at_each_level_are_refused_quickly():
    structs = chain("struct S{this} {{ a: S{next}, b: S{next} }}", 25) + "struct S25 { a: u32 }"
    functions = chain("fn f{this}(p: ptr<private, S{this}>) {{ f{next}(&p.a); f{next}(&p.b); }}", 25)
    source = with_body(
        "f0(&s);", f"{structs} {functions} fn f25(p: ptr<private, S25>) {{}} var<private> s: S0;"
    )
    with pytest.raises(ShaderError, match="too many: pass values, or pointers to whole variables"):
        mend(read_interface(source), frozenset())


def test_the_limit_on_branches():
    with pytest.raises(ShaderError, match="limited to 5,000 branches"):
        read_interface(with_body("if true {}" + " else if true {}" * 5000))
