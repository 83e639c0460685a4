"""Reads what the user's own files do between their imports. None of them is run before the launch."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import resolve_name
from types import CodeType
from typing import NamedTuple

_ABOUT_THE_RANK = re.compile(r"(?i)rank|procid|master|is_(main|global_zero)|process_(index|zero)").search
_PRESENCE = re.compile(r"'\w+' (not )?in os.environ")  # which is the same in all ranks
_DEEPEST = 10_000  # calls, which follow a large checkout's imports and functions into each other
_IS_FUNCTION = 1  # CO_OPTIMIZED


class Before(NamedTuple):
    """What the script may have done when it first imports a module."""

    set_up: frozenset[str] = frozenset()  # libraries
    variables: frozenset[str] = frozenset()
    has_asked_for_rank: bool = False  # so that only some ranks import it


class UserCode:
    def __init__(self, sources: dict[str, bytes], packages: dict[str, str]) -> None:
        """By module. The first is the script."""
        self._trees, self._packages = {name: ast.parse(source) for name, source in sources.items()}, packages
        self._names = {name: _imported_names(tree) for name, tree in self._trees.items()}
        self._values: dict[str, set[object]] = defaultdict(set)  # by variable. None stands for any.
        self._functions: dict[str, list[tuple[str, ast.AST]]] = defaultdict(list)
        self.patched: set[str] = set()  # such as torch.nn.Linear
        self.calls_putenv = self.replaces_modules = False
        for module, tree in self._trees.items():
            self._read_variables(tree, [])
            for node in ast.walk(tree):
                self._read(module, node)
        self.before: dict[str, Before] = {}
        self._done, self._unread = Before(), set(self._trees)
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _DEEPEST))
        for script in list(self._trees)[:1]:
            self._enter(script)
        sys.setrecursionlimit(limit)

    def is_constant(self, name: str, value: object) -> bool:
        """Whether every rank and launch that sets this variable gives it that value."""
        return value is not None and self._values.get(name) == {value}

    def varies(self, name: str) -> bool:
        return not any(self.is_constant(name, value) for value in self._values[name])

    def _read(self, module: str, node: ast.AST) -> None:
        match node:
            case ast.FunctionDef(name):
                self._functions[name].append((module, node))
            case ast.Attribute(ctx=ast.Store()):
                self.patched |= {self._dotted(module, node)} - {""}
            case ast.Subscript(mapping, _, ast.Store()) | ast.Call(ast.Attribute(mapping, "update" | "setdefault")):
                self.replaces_modules |= self._dotted(module, mapping) == "sys.modules"
            case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _]):
                self.patched |= {self._dotted(module, ast.Attribute(owner, name))} - {""}
            case ast.Call(function):
                self.calls_putenv |= self._dotted(module, function) in ("os.putenv", "os.unsetenv")

    def _read_variables(self, node: ast.AST, conditions: list[ast.AST]) -> None:
        for name, value in _settings(node):
            # A test of __name__, or of the variable itself, comes out the same in each rank.
            is_sure = all("__name__" in (text := ast.dump(each)) or repr(name) in text for each in conditions)
            self._values[name].add(value.value if is_sure and isinstance(value, ast.Constant) else None)
        if isinstance(node, ast.If | ast.While | ast.Match):
            conditions = [*conditions, node.subject if isinstance(node, ast.Match) else node.test]
        for child in ast.iter_child_nodes(node):
            self._read_variables(child, conditions)

    def _enter(self, module: str) -> None:
        if package := module.rpartition(".")[0]:
            self._enter(package)
        if module in self._unread:
            self._unread.remove(module)
            self._follow(module, self._trees[module])

    def _follow(self, module: str, parent: ast.AST, is_per_rank: bool = False) -> None:
        """In the order of the text, through every branch, and into each function where it is first named."""
        is_per_rank |= isinstance(parent, ast.If) and bool(_ABOUT_THE_RANK(_PRESENCE.sub("", ast.unparse(parent.test))))
        for node in ast.iter_child_nodes(parent):
            for imported in _imported_modules(node, self._packages[module]):
                self.before.setdefault(imported, self._done._replace(has_asked_for_rank=is_per_rank))
                self._enter(imported)
            if isinstance(node, ast.Name | ast.Attribute):
                is_own = (root := self._dotted(module, node).partition(".")[0]) in self._trees or not root
                name = node.id if isinstance(node, ast.Name) else node.attr
                for home, function in self._functions.pop(name, ()) if is_own else ():
                    self._follow(home, function, is_per_rank)
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self._follow(module, node, is_per_rank)
            variables = self._done.variables.union(name for name, _ in _settings(node))
            self._done = Before(self._done.set_up.union(self._set_up_by(module, node)), variables)

    def _set_up_by(self, module: str, node: ast.AST) -> Iterator[str]:
        match node:
            case ast.Expr(ast.Call(target)) | ast.Subscript(target, _, ast.Store()):
                library, _, rest = self._dotted(module, target).partition(".")
                # PyTorch's other calls mean nothing to an import, and most scripts have some.
                if library and library not in sys.stdlib_module_names and (library != "torch" or "set_default" in rest):
                    yield library

    def _dotted(self, module: str, node: ast.expr) -> str:
        """Empty unless it begins with something imported."""
        if isinstance(node, ast.Attribute):
            return (owner := self._dotted(module, node.value)) and f"{owner}.{node.attr}"
        return self._names[module].get(node.id, "") if isinstance(node, ast.Name) else ""


def names_used_on_import(code: CodeType) -> set[str]:
    classes = (each for each in code.co_consts if isinstance(each, CodeType) and not each.co_flags & _IS_FUNCTION)
    return set(code.co_names).union(*map(names_used_on_import, classes))


def _settings(node: ast.AST, loop: tuple[str, list[ast.expr]] = ("", [])) -> Iterator[tuple[str, ast.expr]]:
    """Each variable that it sets, with the value. `loop` is the name that runs over some keys."""
    found: list[tuple[ast.expr, ast.expr | None, ast.expr]] = []
    match node:
        case ast.For(ast.Name(name), ast.Tuple(names) | ast.List(names), body):
            for each in body:
                yield from _settings(each.value if isinstance(each, ast.Expr) else each, (name, names))
        case ast.Assign(targets, value):
            found = [(each.value, each.slice, value) for each in targets if isinstance(each, ast.Subscript)]
        case ast.Call(ast.Attribute(mapping, "setdefault"), [key, value]):
            found = [(mapping, key, value)]
        case ast.Call(ast.Attribute(mapping, "update"), [ast.Dict(keys, values)]):
            found = [(mapping, *pair) for pair in zip(keys, values, strict=True)]
        case ast.Call(ast.Attribute(mapping, "update"), [], keywords):
            found = [(mapping, ast.Constant(each.arg), each.value) for each in keywords]
    for mapping, given, value in found:
        if ast.unparse(mapping).endswith("environ"):
            meant = loop[1] if isinstance(given, ast.Name) and given.id == loop[0] else [given]
            yield from ((str(each.value), value) for each in meant if isinstance(each, ast.Constant) and each.value)


def _imported_names(tree: ast.AST) -> dict[str, str]:
    """What each stands for."""
    names: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {each.asname: each.name for each in node.names if each.asname}
            names |= {(first := each.name.partition(".")[0]): first for each in node.names if not each.asname}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    return names


def _imported_modules(node: ast.AST, package: str) -> list[str]:
    """With the names that may be modules."""
    if isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) - (not package):
        module = resolve_name("." * node.level + (node.module or ""), package)
        return [module, *(f"{module}.{each.name}" for each in node.names)]
    return [each.name for each in node.names] if isinstance(node, ast.Import) else []
