"""Replaces macros by the rules of C, with explicit stacks in place of recursion."""

from collections.abc import Generator, Iterable, Iterator, Mapping

from taskgraph.wgsl.limits import MAX_MACRO_TOKENS, MAX_NESTING, MAX_SOURCE_CHARACTERS
from taskgraph.wgsl.preprocess.budget import Budget
from taskgraph.wgsl.preprocess.macros import OTHER_ARGUMENTS, Macro
from taskgraph.wgsl.preprocess.scan import Token, is_one_token
from taskgraph.wgsl.source import File, shorten

Steps = Generator[list[Token], list[Token], list[Token]]
"""Yields each argument that it needs expanded, is sent the expansion, and returns its own result."""


class _Input:
    """Tokens still to be read: the results of macros first, then, only as arguments, those of the file."""

    def __init__(self, tokens: list[Token], following: Iterable[Token], active: set[str]) -> None:
        self._stack: list[Token | str] = [*reversed(tokens)]  # a str marks the end of that macro's result
        self._following = iter(following)
        self._active = active
        self.last_of_file: Token | None = None

    def push(self, name: str, result: list[Token]) -> None:
        self._active.add(name)
        self._stack.append(name)
        self._stack += reversed(result)

    def pop(self) -> Token | None:
        while self._stack:
            item = self._stack.pop()
            if not isinstance(item, str):
                return item._replace(final=True) if item.text in self._active else item
            self._active.remove(item)
        return None

    def take_opening_bracket(self) -> bool:
        if token := self.pop():
            if token.text != "(":
                self._stack.append(token)
        else:
            token = next(self._following, None)
        return token is not None and token.text == "("

    def __iter__(self) -> Iterator[Token]:
        yield from iter(self.pop, None)
        for token in self._following:
            self.last_of_file = token
            yield token


class Expander:
    def __init__(self, macros: Mapping[str, Macro]) -> None:
        self._macros = macros
        self._active: set[str] = set()
        self._tokens = Budget(MAX_MACRO_TOKENS, "macros expand to more than the limit of {} tokens")
        self._joined = Budget(MAX_SOURCE_CHARACTERS, "## joins more than the limit of {} characters")
        self._file, self._offset, self._in_condition = File("", ""), 0, False

    def use(self, file: File, name: Token, following: Iterator[Token]) -> tuple[list[Token], int]:
        """What one use of a macro becomes, and where in the file that use ends."""
        self._file, self._offset, self._in_condition = file, name.offset, False
        pending = _Input([name], following, self._active)
        return self._run(pending), (pending.last_of_file or name).end

    def condition(self, file: File, tokens: list[Token], offset: int) -> list[Token]:
        self._file, self._offset, self._in_condition = file, offset, True
        return self._run(_Input(tokens, (), self._active))

    def _run(self, pending: _Input) -> list[Token]:
        stack = [self._expand(pending)]
        result: list[Token] | None = None
        while stack:
            try:
                argument = next(stack[-1]) if result is None else stack[-1].send(result)
            except StopIteration as finished:
                stack.pop()
                result = finished.value
                continue
            if len(stack) > MAX_NESTING:
                raise self._file.error(self._offset, f"macros nest deeper than the limit of {MAX_NESTING}")
            stack.append(self._expand(_Input(argument, (), self._active)))
            result = None
        assert result is not None
        return result

    def _expand(self, pending: _Input) -> Steps:
        done: list[Token] = []
        while token := pending.pop():
            macro = self._macros.get(token.text)
            if macro is None or token.final or (self._in_condition and _ends_in_defined(done)):
                done.append(token)
            elif macro.parameters is None:
                pending.push(token.text, (yield from self._substitute(token, macro, {})))
            elif pending.take_opening_bracket():
                arguments = self._arguments(token, macro.parameters, pending)
                pending.push(token.text, (yield from self._substitute(token, macro, arguments)))
            else:
                done.append(token)
        return done

    def _arguments(self, name: Token, parameters: dict[str, int], pending: _Input) -> dict[str, list[Token]]:
        arguments: list[list[Token]] = [[]]
        keeps_commas = parameters.get(OTHER_ARGUMENTS)
        depth = 0
        for token in pending:
            self._spend(1)
            depth += (token.text == "(") - (token.text == ")")
            if depth < 0:
                return self._match(name, parameters, arguments)
            if token.text == "," and depth == 0 and len(arguments) - 1 != keeps_commas:
                arguments.append([])
            else:
                arguments[-1].append(token)
        problem = f"the arguments of macro '{shorten(name.text)}' need a ')' before the next directive"
        raise self._file.error(name.offset, f"{problem} or the end of the file")

    def _match(
        self, name: Token, parameters: dict[str, int], arguments: list[list[Token]]
    ) -> dict[str, list[Token]]:
        if not parameters and arguments == [[]]:
            return {}
        variable = OTHER_ARGUMENTS in parameters
        if variable and len(arguments) == len(parameters) - 1:
            arguments.append([])
        if len(arguments) != len(parameters):
            wanted = len(parameters) - variable
            count = f"{'at least ' * variable}{wanted} argument{'s' * (wanted != 1)}"
            problem = f"macro '{shorten(name.text)}' takes {count}, not {len(arguments)}"
            if len(arguments) > wanted and any(token.text == "<" for each in arguments for token in each):
                problem += "; a comma inside <> separates arguments too, so give such a type an alias"
            raise self._file.error(name.offset, problem)
        return dict(zip(parameters, arguments, strict=True))

    def _substitute(self, name: Token, macro: Macro, arguments: dict[str, list[Token]]) -> Steps:
        result: list[Token] = []
        expanded: dict[str, list[Token]] = {}
        body = macro.body
        left = 0  # where in the result the left operand of a ## would start
        for index, word in enumerate(body):
            if word.text == "##":
                continue
            spaced = word.spaced if index else name.spaced
            joins = index > 0 and body[index - 1].text == "##"
            if word.text not in arguments:
                part = [Token(word.text, name.offset, spaced, copied=False)]
            elif joins or (index + 1 < len(body) and body[index + 1].text == "##"):
                part = _respaced(arguments[word.text], spaced)
            else:
                if word.text not in expanded:
                    expanded[word.text] = yield arguments[word.text]
                part = _respaced(expanded[word.text], spaced)
            self._spend(len(part) or 1)
            if not joins:
                left = len(result)
            elif part and len(result) > left:
                part[0] = self._join(name, result.pop(), part[0])
            result += part
        return result

    def _join(self, name: Token, left: Token, right: Token) -> Token:
        text = left.text + right.text
        self._joined.spend(len(text), self._file, self._offset)
        if text == "##" or not is_one_token(text):
            problem = f"## in macro '{shorten(name.text)}' gives '{shorten(text)}', which is not one token"
            raise self._file.error(name.offset, problem)
        return Token(text, name.offset, left.spaced, copied=False)

    def _spend(self, tokens: int) -> None:
        self._tokens.spend(tokens, self._file, self._offset)


def _respaced(tokens: list[Token], spaced: bool) -> list[Token]:
    return [tokens[0]._replace(spaced=spaced), *tokens[1:]] if tokens else []


def _ends_in_defined(tokens: list[Token]) -> bool:
    last = [token.text for token in tokens[-2:]]
    return last[-1:] == ["defined"] or last == ["defined", "("]
