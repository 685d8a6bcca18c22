"""Which of the notebook's names a cell may read. Too many costs time; too few changes what the cell does."""

import ast
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from nbcluster.cells.analysis.mentions import (
    ANY_NAME,
    PANDAS_EXPRESSIONS,
    QUOTED_NAME,
    Mentions,
    at_names,
    expanded,
    mentions_of,
    words_in,
)

_MAGIC_OPTIONS = re.compile(r"\s*(?:-[nrplsTDf] *\S+\s+|--?[a-zA-Z][\w-]*\s+)*")
_SHELL_CALLS = ("run_line_magic", "run_cell_magic", "system", "getoutput")
_CODE_MAGICS = ("time", "timeit", "prun", "capture", "debug", "lprun", "memit", "mprun")
_OUR_MAGICS = ("remote", "cluster")
_LETS_ERRORS_OUT = ("open", "no_grad", "inference_mode", "autocast", "Pool", "TemporaryDirectory", "tqdm")
_ONLY_LOOKS = ("print", "display", "len", "repr")
_NAMESPACE_MAGICS = ("who", "whos", "who_ls", "psearch", "pinfo", "pinfo2", "store")
_NAMESPACES = ("globals", "locals", "vars", "dir")
Visits = Iterator[ast.AST | None]
"""The nodes to visit next. Each has been visited in full when the one after it is asked for."""


@dataclass
class Reads:
    names: set[str] = field(default_factory=set)
    """All that may be read before it is surely assigned."""
    deleted: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    surely_assigned: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    """Names that look as if they are changed in place, as in `a[0] = 1` or `a.fit(X)`."""
    augmented: set[str] = field(default_factory=set)
    """The targets of `+=` and the like, which changes a list or an array in place."""
    handed_over: set[str] = field(default_factory=set)
    """Arguments of calls that are made for their effect, as in `train(model)`."""
    later: set[str] = field(default_factory=set)
    """Globals of the code that the cell defines, which may run after the cell."""
    attributes: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)
    """The names that imports bind."""
    quoted: set[str] = field(default_factory=set)
    """The words in its strings, apart from names that it has surely assigned by then."""
    when_used: dict[str, set[str]] = field(default_factory=dict)
    """For each function and class that it defines, the globals that using it may read."""
    registered: set[str] = field(default_factory=set)
    """Its classes that a decorator, a metaclass or a base is handed, and may use under no name."""
    subclasses: dict[str, set[str]] = field(default_factory=dict)
    """The classes that it defines, by the names of their bases."""

    @property
    def needed(self) -> set[str]:
        """What the cell cannot do without, as it never assigns them."""
        return self.names - self.assigned

    def mentions(self) -> Mentions:
        return Mentions(set(self.names), self.attributes | self.imports, set(self.quoted))


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def find(tree: ast.AST, transform: Callable[[str], str]) -> Reads:
    """`transform` turns IPython's syntax into Python, for the code that magics such as `%time` run."""
    finder = _Finder(transform)
    finder.run(tree)
    if finder.found.attributes & PANDAS_EXPRESSIONS:
        finder.found.names |= finder.at_names
    finder.found.surely_assigned = finder.sure
    return finder.found


class _Finder:
    """Visits in the order of execution, keeping the set of names that are sure to be assigned by then.

    Its methods yield the nodes to visit, where `ast.NodeVisitor`'s would recurse, so that it takes any code
    that Python does, such as hundreds of `elif`s or of chained calls.
    """

    def __init__(self, transform: Callable[[str], str]) -> None:
        self.found = Reads()
        self.sure: set[str] = set()
        self.at_names: set[str] = set()
        self._transform = transform
        self._when_used = self.found.when_used
        self._class = ""

    def run(self, tree: ast.AST) -> None:
        stack: list[Visits] = [iter([tree])]
        while stack:
            for node in stack[-1]:
                if node is not None:
                    visit = getattr(self, f"visit_{type(node).__name__}", ast.iter_child_nodes)
                    stack.append(visit(node) or iter(()))
                    break
            else:
                stack.pop()

    def _read(self, names: Iterable[str]) -> None:
        todo = list(names)
        for name in todo:
            if name not in self.sure:
                self.found.names.add(name)
            todo += self._when_used.get(name, set()).difference(todo)

    def _assign(self, name: str) -> None:
        self.sure.add(name)
        if not self._class:
            self.found.assigned.add(name)

    def _perhaps(self, nodes: Iterable[ast.AST | None]) -> Generator[ast.AST | None, None, set[str]]:
        """Code that may not run, or not to its end. Returns what is sure if it does."""
        before, self.sure = self.sure, set(self.sure)
        yield from nodes
        after, self.sure = self.sure, before & self.sure
        return after

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self._read([node.id, ANY_NAME] if node.id in ("eval", "exec", "globals") else [node.id])
        elif isinstance(node.ctx, ast.Store):
            self._assign(node.id)
        else:
            self.found.deleted.add(node.id)

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str):
            self.found.quoted.update(words_in(node.value) - self.sure)
            self.at_names.update(set(at_names(node.value)) - self.sure)

    def visit_Attribute(self, node: ast.Attribute) -> Visits:
        self.found.attributes.add(node.attr)
        self._note_change(node)
        yield node.value

    def visit_Subscript(self, node: ast.Subscript) -> Visits:
        self._note_change(node)
        match node:
            case ast.Subscript(ast.Name("Out"), ast.Constant(int(number))):
                self._read([f"_{number}"])  # The same value, without the rest of the history.
            case ast.Subscript(ast.Call(ast.Name(name), []), ast.Constant() as key) if name in _NAMESPACES:
                yield from self._looks_up(key)
            case _:
                yield from ast.iter_child_nodes(node)

    def visit_Compare(self, node: ast.Compare) -> Visits:
        match node:
            case ast.Compare(ast.Constant() as key, _, [ast.Call(ast.Name(name), [])]) if name in _NAMESPACES:
                yield from self._looks_up(key)
            case _:
                yield from ast.iter_child_nodes(node)

    def _looks_up(self, *texts: ast.AST) -> Visits:
        self._read([QUOTED_NAME])
        yield from texts

    def _note_change(self, node: ast.Attribute | ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            self.found.changed.add(_root(node))

    def visit_Expr(self, node: ast.Expr) -> Visits:
        call = node.value
        if isinstance(call, ast.Call) and _root(call.func) not in _ONLY_LOOKS:
            if isinstance(call.func, ast.Attribute):
                self.found.changed.add(_root(call.func))
            self.found.handed_over.update(map(_root, (*call.args, *(each.value for each in call.keywords))))
        yield call

    def visit_Assign(self, node: ast.Assign) -> Visits:
        yield from [node.value, *node.targets]

    def visit_AugAssign(self, node: ast.AugAssign) -> Visits:
        if isinstance(node.target, ast.Name):
            self.found.augmented.add(node.target.id)
            self._read([node.target.id])
        yield from [node.value, node.target]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Visits:
        yield from [node.value, node.annotation, node.value and node.target]

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Visits:
        yield node.value
        yield from self._perhaps([node.target])

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self.found.imports.add(alias.name)
            self._import(alias.asname or alias.name.partition(".")[0])

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        self.found.imports.add(node.module or "")
        for alias in node.names:
            if alias.name != "*":
                self._import(alias.asname or alias.name)

    def _import(self, name: str) -> None:
        self.found.imported.add(name)
        self._assign(name)

    def visit_If(self, node: ast.If) -> Visits:
        yield node.test
        if_true = yield from self._perhaps(node.body)
        if_false = yield from self._perhaps(node.orelse)
        self.sure = if_true & if_false

    def visit_While(self, node: ast.While) -> Visits:
        yield node.test
        yield from self._perhaps(node.body)
        yield from self._perhaps(node.orelse)

    def visit_For(self, node: ast.For | ast.AsyncFor) -> Visits:
        yield node.iter
        yield from self._perhaps([node.target, *node.body])
        yield from self._perhaps(node.orelse)

    visit_AsyncFor = visit_For

    def visit_With(self, node: ast.With | ast.AsyncWith) -> Visits:
        yield from node.items
        after = yield from self._perhaps(node.body)
        # Any other context manager may swallow an exception, and with it the rest of the block.
        makers = [getattr(item.context_expr, "func", None) for item in node.items]
        if all(getattr(each, "attr", getattr(each, "id", "")) in _LETS_ERRORS_OUT for each in makers):
            self.sure = after

    visit_AsyncWith = visit_With

    def visit_Try(self, node: ast.Try) -> Visits:
        sure = yield from self._perhaps([*node.body, *node.orelse])
        for handler in node.handlers:
            sure &= yield from self._perhaps([handler])
        yield from node.finalbody
        self.sure |= sure

    visit_TryStar = visit_Try

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> Visits:
        yield node.type
        if node.name:
            self.sure.add(node.name)
            self.found.deleted.add(node.name)
        yield from node.body

    def visit_match_case(self, node: ast.match_case) -> Visits:
        parts = ast.walk(node.pattern)
        captured = (getattr(part, "name", None) or getattr(part, "rest", None) for part in parts)
        targets = [ast.Name(name, ast.Store()) for name in captured if name]
        yield from self._perhaps([node.pattern, *targets, node.guard, *node.body])

    def _comprehension(self, generators: list[ast.comprehension], results: Sequence[ast.expr]) -> Visits:
        before, self.sure = self.sure, set(self.sure)
        for each in generators:
            yield each.iter
            for part in ast.walk(each.target):
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    self.sure.add(part.id)
                elif isinstance(part, ast.Name):
                    yield part
            yield from each.ifs
        yield from results
        self.sure = before

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp) -> Visits:
        yield from self._comprehension(node.generators, [node.elt])

    visit_SetComp = visit_ListComp

    def visit_DictComp(self, node: ast.DictComp) -> Visits:
        yield from self._comprehension(node.generators, [node.key, node.value])

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> Visits:
        self._globals_of(node)
        yield from self._comprehension(node.generators, [node.elt])

    def _globals_of(self, node: ast.stmt | ast.expr) -> set[str]:
        """The compiler knows best which names in a nested scope are global."""
        statement = node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)
        try:
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            code = compile(ast.Module([statement], []), "<cell>", "exec", flags, dont_inherit=True)
        except SyntaxError:
            return set()  # It is reported when the cell is compiled.
        mentions = mentions_of(code)
        self.found.attributes |= mentions.words
        self.found.quoted |= mentions.quoted - self.sure
        self.found.later |= mentions.names
        return set(mentions.names)

    def _read_from_inside(self, names: set[str]) -> None:
        """Nested scopes do not see what a class body has assigned."""
        if self._class:
            self._when_used.setdefault(self._class, set()).update(names)
        else:
            self._read(names)

    def visit_Lambda(self, node: ast.Lambda) -> Visits:
        yield node.args
        self._read_from_inside(self._globals_of(node))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> Visits:
        yield from [*node.decorator_list, node.args, node.returns]
        names = self._globals_of(node)
        self._assign(node.name)
        self._when_used.setdefault(self._class or node.name, set()).update(names)
        if node.decorator_list:  # A decorator may call it, or hand it to something that will.
            self._read_from_inside(names)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> Visits:
        yield from [*node.decorator_list, *node.bases, *node.keywords]
        outer, self._class = self._class, self._class or node.name
        self._read_from_inside(self._globals_of(node))
        yield from self._perhaps(node.body)
        self._class = outer
        self._assign(node.name)
        bases = set(map(_root, node.bases))
        for base in bases:
            self.found.subclasses.setdefault(base, set()).add(node.name)
        if node.decorator_list or node.keywords or not bases.isdisjoint(self._when_used):
            self.found.registered.add(node.name)

    def visit_Call(self, node: ast.Call) -> Visits:
        match node.func, node.args:
            case ast.Attribute(ast.Call(ast.Name("get_ipython")), method), _ if method in _SHELL_CALLS:
                texts = [str(arg.value) for arg in node.args if isinstance(arg, ast.Constant)]
                magic = texts.pop(0) if method.endswith("magic") and texts else ""
                if magic not in _OUR_MAGICS:
                    yield from self._magic(magic, texts)
            case ast.Name("eval" | "exec" as name), [ast.Constant(str(text))]:
                self._read([name])
                yield from self._perhaps([self._parse(text.strip())])
                return
            case ast.Name(name), [] if name in _NAMESPACES:
                self._read([ANY_NAME])
            case ast.Attribute(ast.Call(ast.Name(name), []), "get"), [ast.Constant(), *_] if (
                name in _NAMESPACES
            ):
                yield from self._looks_up(*node.args)
                return
            case ast.Attribute(ast.Name("pd" | "pandas"), "eval"), _:
                self._read([QUOTED_NAME])
        yield from ast.iter_child_nodes(node)

    def _parse(self, text: str) -> ast.AST | None:
        """Every word of a text that is not code is taken to be read."""
        try:
            return ast.parse(self._transform(text))
        except (SyntaxError, ValueError):
            self._read(words_in(text))
            return None

    def _magic(self, magic: str, texts: list[str]) -> Visits:
        if magic in _NAMESPACE_MAGICS or (magic == "run" and "-i" in " ".join(texts).split()):
            self._read([ANY_NAME])
        if magic not in _CODE_MAGICS:
            self._read(name for text in texts for name in expanded(text))
            return
        for text in texts[magic == "capture" :]:
            tree = self._parse(_MAGIC_OPTIONS.sub("", text, count=1))
            if magic in ("time", "capture"):
                yield tree
            else:
                yield from self._perhaps([tree])
