"""Adds the guard to a kernel's CUDA C source."""

import re
from itertools import accumulate
from pathlib import Path

from slurmrecover.errors import KernelError
from slurmrecover.kernels import refusals
from slurmrecover.kernels.c_hazards import refuse_hazards
from slurmrecover.kernels.c_source import Part, closing, not_understood, parts_of, words_of

_HEADER = Path(__file__).parent / "include/slurmrecover.cuh"
_MACRO = "SLURMRECOVER_INTERRUPTIBLE"
_GUARD = "slurmrecover_guard"

_Edit = tuple[int, int, str]


def cuda_include_dir() -> str:
    """The folder of `slurmrecover.cuh`, for a compiler's -I."""
    return str(_HEADER.parent)


def make_interruptible(source: str, kernel_name: str, *, allow_locks: bool = False) -> str:
    """Returns the source with the header, the guard as the kernel's last parameter, and the check at its top.

    The lines keep their numbers. With `allow_locks`, the kernel may wait in a loop for blocks that have begun.
    """
    if not isinstance(source, str) or not isinstance(kernel_name, str):
        raise KernelError("make_interruptible() takes CUDA C source and a kernel's name, both as text.")
    source = source.removeprefix("\ufeff")
    parts = parts_of(source)
    declarations = _declarations(parts, re.sub(r"<.*", "", kernel_name, flags=re.DOTALL).rpartition("::")[2].strip())
    kernel = _definition(declarations)
    refuse_hazards(kernel, parts, allow_locks)
    edits = [(part.tokens[0].start, part.tokens[-1].end, "") for part in parts if _includes_header(part)]
    if _MACRO in kernel.words:
        _require_guard(kernel, parts)
    else:
        _refuse_other_uses(kernel, parts)
        edits += [_add_parameter(each, parts) for each in declarations]
        edits.append((kernel.tokens[kernel.body].end, kernel.tokens[kernel.body].end, f" {_MACRO}({_GUARD});"))
    for start, end, text in sorted(edits, reverse=True):
        source = source[:start] + text + source[end:]
    has_header = any(part.is_directive and part.name == _MACRO for part in parts)
    return source if has_header else f"{_HEADER.read_text()}#line 1\n{source}"


def check_guarded(source: str, compiled_name: str, allow_locks: bool) -> int | None:
    """Returns the number of parameters, unless a macro hides it. The name may be a mangled one."""
    parts = parts_of(source)
    names = [part.name for part in _kernels(parts) if f"{len(part.name)}{part.name}" in compiled_name]
    name = names[0] if len(set(names)) == 1 and compiled_name.startswith("_Z") else compiled_name
    kernel = _definition(_declarations(parts, name))
    _require_guard(kernel, parts)
    refuse_hazards(kernel, parts, allow_locks)
    parameters = kernel.words[kernel.parameters + 1 : closing(kernel.tokens, kernel.parameters)]
    if any(part.is_directive and part.name in parameters and "," in part.words for part in parts):
        return None
    depths = accumulate((word in "(<[{") - (word in ")>]}") for word in parameters)
    return 1 + sum(word == "," and depth == 0 for word, depth in zip(parameters, depths, strict=True))


def tokens_of(source: str) -> str:
    """Without comments, layout or our header, which another release may word otherwise."""
    header, _, rest = source.partition("#line 1\n")
    return " ".join(word for part in parts_of(rest if rest and _MACRO in header else source) for word in part.words)


def _kernels(parts: list[Part]) -> list[Part]:
    marks = {"__global__"} | {part.name for part in parts if part.is_directive and "__global__" in part.words}
    return [part for part in parts if part.parameters and marks.intersection(part.words[: part.parameters])]


def _declarations(parts: list[Part], name: str) -> list[Part]:
    kernels = _kernels(parts)
    if not any(part.name == name and part.body for part in kernels):
        others = ", ".join(sorted({part.name for part in kernels if part.body})) or "none"
        raise KernelError(
            f"The source defines no __global__ function {name!r}; its kernels are: {others}. "
            "One that a macro or a header defines must be written out."
        )
    return [part for part in kernels if part.name == name]


def _definition(declarations: list[Part]) -> Part:
    first, *others = (part for part in declarations if part.body)
    if others:
        line = first.tokens[first.parameters].line
        raise not_understood(others[0].tokens[0], f"{first.name} is defined in line {line} too; leave only one")
    return first


def _includes_header(part: Part) -> bool:
    return bool(re.fullmatch(r'#include[<"]slurmrecover\.cuh[>"]', "".join(part.words)))


def _require_guard(kernel: Part, parts: list[Part]) -> None:
    last_parameter = kernel.words[closing(kernel.tokens, kernel.parameters) - 1]
    first_line = kernel.tokens[kernel.body : kernel.body + 5]
    is_first = words_of(first_line) == ["{", _MACRO, "(", last_parameter, ")"]
    if not is_first or _directives_between(first_line[0].start, first_line[-1].end, parts):
        fix = f"pass its source through make_interruptible(), or begin it with {_MACRO}(its last parameter)"
        raise refusals.unguarded(kernel.name, fix)


def _directives_between(start: int, end: int, parts: list[Part]) -> list[Part]:
    return [part for part in parts if part.is_directive and start < part.tokens[0].start < end]


def _refuse_other_uses(kernel: Part, parts: list[Part]) -> None:
    for part in parts:
        words = part.words
        if kernel.name in words and part.name != kernel.name and ("<<<" in words or part.is_directive):
            use = part.tokens[words.index(kernel.name)]
            raise not_understood(use, f"{kernel.name} is used here without the guard; add {_MACRO}() yourself")
        if part.name == kernel.name and (part.is_directive or "<<<" in words):
            what = "is a macro too" if part.is_directive else "launches kernels, perhaps itself"
            raise not_understood(part.tokens[0], f"{kernel.name} {what}; add {_MACRO}() yourself")


def _add_parameter(declaration: Part, parts: list[Part]) -> _Edit:
    tokens = declaration.tokens
    opening, end = tokens[declaration.parameters], tokens[at := closing(tokens, declaration.parameters)]
    parameters = tokens[declaration.parameters + 1 : at]
    for directive in _directives_between(opening.start, tokens[declaration.body or -1].start, parts):
        raise not_understood(
            directive.tokens[0], f"a preprocessor directive is inside the signature of {declaration.name}; move it out"
        )
    for token in (token for token in parameters if token.text in ("=", "...", _GUARD)):
        raise not_understood(token, f"no guard can follow '{token.text}' in the parameters; write them all out")
    if words_of(parameters) == ["void"]:
        return parameters[0].start, parameters[0].end, f"unsigned int *{_GUARD}"
    return end.start, end.start, f"{', ' if parameters else ''}unsigned int *{_GUARD}"
