"""The parser's top layer: directives, and the declarations at module scope."""

from taskgraph.errors import ShaderError
from taskgraph.wgsl.parse_statements import StatementParser
from taskgraph.wgsl.preprocess import dialect_hint
from taskgraph.wgsl.source import Source, shorten
from taskgraph.wgsl.syntax import Declaration, Module, Span
from taskgraph.wgsl.tokens import END, NAME, Unexpected

# naga refuses these names in a directive, and judges what they stand for without one.
_UNSUPPORTED_EXTENSIONS = {
    "enable": {"subgroups"},
    "requires": {
        "immediate_address_space",
        "subgroup_id",
        "subgroup_uniformity",
        "uniform_buffer_standard_layout",
        "unrestricted_pointer_parameters",
    },
}


def parse(source: Source) -> Module:
    """Raises ShaderError at the first syntax error."""
    try:
        return _ModuleParser(source).translation_unit()
    except Unexpected as unexpected:
        offset, message = unexpected.args
        hint = dialect_hint(source.text, offset)
        raise source.error(offset, f"{message}: {hint}" if hint else message) from None
    except RecursionError:  # the caller had already used most of the stack
        raise ShaderError(
            f"{source.filename}: brackets nest too deeply for Python's recursion limit"
        ) from None


class _ModuleParser(StatementParser):
    def translation_unit(self) -> Module:
        while self.token.kind in ("enable", "requires", "diagnostic"):
            if self.accept("diagnostic"):
                self.diagnostic_directive()
            else:
                self.extension_directive()
        while self.token.kind != END:
            self.global_declaration()
        return self.module

    def diagnostic_directive(self) -> None:
        for kind in ("(", NAME, ",", NAME):
            self.expect(kind)
        if self.accept("."):
            self.expect(NAME)
        self.accept(",")
        self.expect(")")
        self.expect(";")

    def extension_directive(self) -> None:
        keyword = self.advance()
        if self.token.kind != NAME:
            raise self.expected("the name of an extension")
        names = []
        unsupported = []
        for _ in self.items_until(";"):
            name = self.expect(NAME)
            names.append(name.text)
            if name.text in _UNSUPPORTED_EXTENSIONS[keyword.text]:
                unsupported.append(Span(name.offset, self.token.end if self.token.kind == "," else name.end))
        if len(unsupported) == len(names):
            unsupported = [self.since(keyword.offset)]
        self.module.unsupported += unsupported
        if keyword.text == "enable":
            self.module.enables.update(names)

    def global_declaration(self) -> None:
        self.steps, start = [], self.token.offset
        attributes = self.attributes()
        if self.accept(";"):
            return
        if self.accept("const_assert"):
            self.expression()
            self.expect(";")
            self.module.assertions += self.steps
            return
        declaration = self.named_declaration()
        declaration.attributes = attributes
        declaration.start, declaration.end = self.since(start)
        declaration.steps = self.steps
        if self.module.declarations.setdefault(declaration.name, declaration) is not declaration:
            raise self.module.source.error(
                declaration.offset, f"'{shorten(declaration.name)}' is declared twice; rename one of them"
            )

    def named_declaration(self) -> Declaration:
        if self.accept("fn"):
            return self.function()
        if self.accept("struct"):
            struct = self.named("struct")
            self.expect("{")
            struct.members = [self.typed_name("member") for _ in self.items_until("}")]
            return struct
        if self.accept("alias"):
            declaration = self.named("alias")
            self.expect("=")
            declaration.type = self.kept_type()
        elif self.token.kind in ("var", "const", "override"):
            declaration = self.value_declaration()
        elif self.token.kind in ("enable", "requires", "diagnostic"):
            raise self.module.source.error(self.token.offset, f"{self.token} must precede all declarations")
        else:
            raise self.expected("a declaration (fn, var, const, override, struct or alias)")
        self.expect(";")
        return declaration

    def function(self) -> Declaration:
        function = self.named("fn")
        self.expect("(")
        function.parameters = [self.typed_name("parameter") for _ in self.items_until(")")]
        if self.accept("->"):
            self.attributes()
            function.type = self.kept_type()
        self.statements = function.statements
        with self.scope():
            for parameter in function.parameters:
                self.declare(parameter)
            function.body = self.block()
        return function

    def named(self, kind: str) -> Declaration:
        name = self.expect(NAME)
        return Declaration(kind, name.text, name.offset)

    def typed_name(self, kind: str) -> Declaration:
        start, attributes = self.token.offset, self.attributes()
        declaration = self.named(kind)
        declaration.start, declaration.attributes, declaration.builtin = start, attributes, self.builtin
        self.expect(":")
        declaration.type = self.kept_type()
        return declaration
