"""Reads a YAML file of typed settings, with errors that point at the line to fix."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import msgspec
import yaml
from msgspec import Meta, Struct

from slurmrecover.core.model.options import parse_duration
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.system.text import decode

_MAX_BYTES, _MAX_VALUES, _MAX_DEPTH = 256 * 1024, 10_000, 16
_MAX_PROBLEMS, _MAX_QUOTED = 20, 200
Checks = Mapping[str, Callable[[Any], None]]  # by dotted key
_DURATION, _WORDS = {"duration": True}, {"words": True}
Duration = Annotated[float, Meta(ge=0, le=30 * 86400, extra=_DURATION)]
Deadline = Annotated[float, Meta(gt=0, le=30 * 86400, extra=_DURATION)]
AbsolutePath = Annotated[str, Meta(pattern="^/")]


class ConfigError(SlurmRecoverError):
    pass


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A mapping in a file of settings."""


def read(path: Path, root: type[Section], what: str = "config", checks: Checks | None = None) -> dict[str, Any]:
    """The settings that the file gives, checked, as plain data."""
    try:
        with path.open("rb") as file:
            if len(data := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise ConfigError(
                    f"{path} is larger than {_MAX_BYTES // 1024} KiB, which is too large for a {what}; is it the "
                    "right file?"
                )
        document = _Loader(decode(data)).get_single_node()
    except OSError as error:
        raise ConfigError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        said = problem if isinstance(error, _TooMuchError) else f"this is not YAML ({str(problem)[:_MAX_QUOTED]})"
        raise ConfigError(f"{path}, line {mark.line + 1 if mark else 1}: {said}.") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} holds control characters; save it as plain UTF-8 text.") from None
    checker = _Checker(path, root, checks or {})
    settings = checker.section(document, root, "") if document else {}
    if checker.problems:
        raise ConfigError("\n".join(checker.problems))
    return settings


class _TooMuchError(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    """Bounds the work of all that follows. An alias counts as what it stands for."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth, self._count, self._sizes = 0, 0, dict[int, int]()

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        mark, before, self._depth = self.get_mark(), self._count, self._depth + 1
        if self._depth > _MAX_DEPTH:
            raise _TooMuchError(
                problem=f"this is nested more than {_MAX_DEPTH} levels deep, which no setting needs", problem_mark=mark
            )
        is_alias, node = self.check_event(yaml.AliasEvent), super().compose_node(parent, index)
        self._count += self._sizes.get(id(node), _MAX_VALUES + 1) if is_alias else 1  # unknown: it holds itself
        self._sizes.setdefault(id(node), self._count - before)
        if self._count > _MAX_VALUES:
            raise _TooMuchError(problem=f"there are over {_MAX_VALUES:,} values; shorten it", problem_mark=mark)
        self._depth -= 1
        return node


class _Checker:
    """Walks the YAML nodes rather than their values, because only nodes know their line."""

    def __init__(self, path: Path, root: type[Section], checks: Checks) -> None:
        self._checks = checks
        self.problems: list[str] = []
        self._path = path
        self._keys = all_keys(root)

    def section(self, node: yaml.Node, kind: type[Struct], prefix: str) -> dict[str, Any]:
        fields = {field.name: field.type for field in msgspec.structs.fields(kind)}
        if node.tag.endswith(":null"):
            return {}
        if not isinstance(node, yaml.MappingNode):
            what = repr(prefix.rstrip(".")) if prefix else "the config"
            self._report(node, f"{what} must hold lines of 'key: value', with the keys {', '.join(fields)}")
            return {}
        values: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value if isinstance(key_node.value, str) else "?"
            if key not in fields:
                suggestion = _suggest_key(key, prefix, list(fields), self._keys)
                self._report(key_node, f"unknown key {prefix + key!r}; {suggestion}")
            elif key in values:
                self._report(key_node, f"{prefix + key!r} is given twice; keep one")
            elif _is_section(fields[key]):
                values[key] = self.section(value_node, fields[key], f"{prefix}{key}.")
            elif get_origin(fields[key]) is dict:
                values[key] = self._table(value_node, fields[key], prefix + key)
            else:
                values[key] = self._value(value_node, fields[key], prefix + key)
        return values

    def _table(self, node: yaml.Node, kind: Any, name: str) -> dict[Any, Any]:
        """Sections under keys of the writer's choice."""
        if not isinstance(node, yaml.MappingNode):
            if not node.tag.endswith(":null"):
                self._report(node, f"{name!r} must hold lines of 'name: {{key: value}}'")
            return {}
        key_kind, section_kind = get_args(kind)
        table: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            is_text = key_kind is str and isinstance(key_node.value, str)
            key = key_node.value if is_text else self._value(key_node, key_kind, name)
            if key is not None and key in table:
                self._report(key_node, f"'{name}.{key}' is given twice; keep one")
            table[key] = self.section(value_node, section_kind, f"{name}.{key}.")
        return table

    def _value(self, node: yaml.Node, kind: Any, key: str) -> Any:
        info = msgspec.inspect.type_info(kind)
        value: Any
        try:
            if isinstance(info, msgspec.inspect.Metadata) and info.extra == _DURATION:
                # From the text, since YAML reads 1:30 as 90 and 010 as 8.
                value = parse_duration(node.value if isinstance(node.value, str) else "...")
            elif isinstance(info, msgspec.inspect.Metadata) and info.extra == _WORDS:
                value = _words(node)
            else:
                value = yaml.SafeLoader("").construct_document(node)
            checked = msgspec.convert(value, kind, strict=False)  # templates quote numbers
            if isinstance(checked, tuple) and (repeated := [it for it, times in Counter(checked).items() if times > 1]):
                raise ValueError(f"it lists {repeated[0]} twice")
        except (ValueError, yaml.YAMLError, msgspec.ValidationError) as error:
            self._report(node, f"{key!r}: {_advice(info, node, error)}")
            return None
        try:
            self._checks[key](checked) if checked and key in self._checks else None
        except ValueError as error:
            self._report(node, f"{key!r}: {error}")
        return msgspec.to_builtins(checked)

    def _report(self, node: yaml.Node, problem: str) -> None:
        if len(self.problems) == _MAX_PROBLEMS:
            raise ConfigError("\n".join([*self.problems, "There are more errors; fix these first."]))
        if len(problem) > 2 * _MAX_QUOTED:
            problem = f"{problem[:_MAX_QUOTED]} ... {problem[-_MAX_QUOTED:]}"
        ending = "" if problem.endswith("?") else "."
        self.problems.append(f"{self._path}, line {node.start_mark.line + 1}: {problem}{ending}")


def _words(node: yaml.Node) -> list[str]:
    """One text or a list of them, as typed."""
    nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(each, yaml.ScalarNode) for each in nodes):
        raise ValueError("write one value, or a list like [a, b]; put one that holds a colon in quotes")
    return [each.value.strip() for each in nodes if not each.tag.endswith(":null")]


def _is_section(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


def all_keys(root: type[Section]) -> list[str]:
    keys = []
    for top in msgspec.structs.fields(root):
        inner = [field.name for field in msgspec.structs.fields(top.type)] if _is_section(top.type) else []
        keys += [f"{top.name}.{name}" for name in inner] or [top.name]
    return keys


def _suggest_key(key: str, prefix: str, siblings: list[str], keys: list[str]) -> str:
    everywhere = {full.rpartition(".")[2]: full for full in keys}
    everywhere |= {name: prefix + name for name in siblings}
    if close := difflib.get_close_matches(
        key[:_MAX_QUOTED].lower().replace("-", "_").rpartition(".")[2], everywhere, n=1
    ):
        section, _, name = everywhere[close[0]].rpartition(".")
        if section == prefix.rstrip("."):
            return f"did you mean {name!r}?"
        return f"did you mean {name!r}, {f'indented under {section!r}' if section else 'not indented'}?"
    return f"the keys here are {', '.join(siblings)}"


def _advice(info: msgspec.inspect.Type, node: yaml.Node, error: Exception) -> str:
    given = repr(node.value) if isinstance(node.value, str) else "this"
    match info:
        case msgspec.inspect.UnionType(types=[only, msgspec.inspect.NoneType()]):
            return _advice(only, node, error)
        case msgspec.inspect.Metadata(extra_json_schema={"description": wanted}):
            return f"{given} is not {wanted}"
        case msgspec.inspect.EnumType(cls=kind):
            return f"{given} is not one of {', '.join(member.value for member in kind)}"
        case msgspec.inspect.LiteralType(values=choices):
            return f"{given} is not one of {', '.join(map(str, choices))}"
        case msgspec.inspect.BoolType():
            return f"{given} is not true or false"
        case msgspec.inspect.IntType(ge=least):
            return f"{given} is not a whole number of {least or 0} or more"
        case msgspec.inspect.VarTupleType() if not isinstance(node, yaml.SequenceNode):
            return f"{given} is not a list; write it in brackets, like [a, b]"
        case msgspec.inspect.VarTupleType(msgspec.inspect.Metadata(extra_json_schema={"description": wanted})):
            return str(error) if "twice" in str(error) else f"each entry must be {wanted}"
    if "matching regex" in str(error):
        return f"{given} is not an absolute path"
    return re.sub(r"^Expected", "expected", str(error).splitlines()[0].replace("`", ""))
