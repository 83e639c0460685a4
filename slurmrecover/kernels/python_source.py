"""Reads a Numba or Triton kernel, and refuses it unless it is guarded and its blocks are independent."""

import ast
import inspect
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from slurmrecover.errors import KernelError
from slurmrecover.kernels import refusals

_FRESH_READ = re.compile(r"\batomic[._]|volatile=True|cache_modifier='\.c[gv]'")
_SWAP = re.compile(r"\batomic[._](cas|compare_and_swap)\b")


def function_of(kernel: object) -> FunctionType | None:
    """What a Numba or Triton decorator has wrapped."""
    if type(kernel).__module__.partition(".")[0] not in ("numba", "numba_cuda", "triton"):
        return None
    function = getattr(kernel, "py_func", None) or getattr(kernel, "fn", None)
    return function if isinstance(function, FunctionType) else None


def guard_parameter(function: FunctionType, guard_module: str, allow_locks: bool) -> str:
    name, tree = function.__name__, _tree(function)
    match tree.body[bool(ast.get_docstring(tree)) :]:
        case [ast.If(test=ast.Call(func=called, args=[ast.Name(id=guard)]), body=[ast.Return()]), *_] if (
            guard in inspect.signature(function).parameters
            and (check := function_of(_resolve(called, _names(function))))
            and check.__module__ == guard_module
        ):
            pass
        case _:
            fix = f"import skip_block from {guard_module}, and begin it with `if skip_block(guard): return`"
            raise refusals.unguarded(name, fix)
    for each, tree in _reached(function, {check}):
        for node in ast.walk(tree):
            if getattr(node, "attr", None) == "this_grid" or getattr(node, "id", None) == "this_grid":
                raise refusals.grid_wide(name, f"this_grid in {each.__name__}()")
            if isinstance(node, ast.While) and not allow_locks and _waits(node):
                raise refusals.waiting(name, f"{each.__name__}()")
    return guard


def code_of(function: FunctionType) -> str:
    """With the device functions that it calls, and without comments, layout or our guard."""
    reached = (tree for each, tree in _reached(function, set()) if not each.__module__.startswith(f"{__package__}."))
    return "\n".join(ast.unparse(each) for tree in reached for each in tree.body[bool(ast.get_docstring(tree)) :])


def _tree(function: FunctionType) -> ast.FunctionDef:
    try:
        source = inspect.getsource(function)
        # An indented function is parsed as a block, since a string in it may keep it from being dedented.
        module = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
        return next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    except (OSError, SyntaxError, StopIteration):
        raise KernelError(f"The source of {function.__name__} cannot be read; define it with def in a file.") from None


def _names(function: FunctionType) -> Mapping[str, Any]:
    return ChainMap(dict(inspect.getclosurevars(function).nonlocals), function.__globals__)


def _resolve(node: ast.AST, names: Mapping[str, Any]) -> object:
    if isinstance(node, ast.Attribute) and isinstance(module := _resolve(node.value, names), ModuleType):
        return getattr(module, node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None


def _reached(function: FunctionType, seen: set[FunctionType]) -> Iterator[tuple[FunctionType, ast.FunctionDef]]:
    seen.add(function)
    yield function, (tree := _tree(function))
    names = _names(function)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        called = function_of(_resolve(call.func, names))
        if called and called not in seen and not called.__module__.startswith(("numba.", "triton.")):
            yield from _reached(called, seen)


def _waits(loop: ast.While) -> bool:
    """Whether its end hangs on a fresh read."""
    tests = [loop.test]
    if isinstance(loop.test, ast.Constant):
        tests = [node.test for node in ast.walk(loop) if isinstance(node, ast.If)]
    tested = {node.id for test in tests for node in ast.walk(test) if isinstance(node, ast.Name)}
    assignments = [node for node in ast.walk(loop) if isinstance(node, ast.Assign)]
    assigned = {ast.unparse(target) for node in assignments for target in node.targets}
    values = [node.value for node in assignments if tested.intersection(map(ast.unparse, node.targets))]
    reads = [*tests, *(each for each in values if not _is_an_update(each, assigned))]
    return any(_FRESH_READ.search(ast.unparse(each)) for each in reads)


def _is_an_update(value: ast.expr, assigned: set[str]) -> bool:
    """A swap that expects what the loop has just read builds another atomic, and waits for nobody."""
    match value:
        case ast.Call(func=called, args=[*_, expected, _]) if _SWAP.search(ast.unparse(called)):
            return ast.unparse(expected) in assigned
    return False
