"""Writes the man pages into a folder: one for each command from its own help, and the config's from its reference."""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from slurmrecover.cli import main
from slurmrecover.cli.commands import GROUPS, SUMMARIES
from slurmrecover.config.loader import DEFAULT_PATH
from slurmrecover.version import VERSION

_REFERENCE = Path(__file__).resolve().parents[1] / "docs/config.md"
_MARKDOWN = MarkdownIt("commonmark").enable("table")
_MANUAL = "The manual is in /usr/share/doc/slurmrecover, or under docs/ in the source."


def pages() -> dict[str, str]:
    """By their paths beneath a folder of man pages."""
    top = click.Context(main, info_name="slurmrecover", **main.context_settings)
    found = [
        _page("slurmrecover", 1, inspect.cleandoc(main.help or ""), _overview(top), "slurmrecover-config(5)"),
        _page("slurmrecover-config", 5, f"The daemon's settings, in {DEFAULT_PATH}", _config(), "slurmrecover(1)"),
        *(
            _page(f"slurmrecover-{name}", 1, SUMMARIES[name], _command(context), "slurmrecover(1)")
            for name, context in _subcommands(top).items()
        ),
    ]
    return dict(found)


def _page(name: str, section: int, summary: str, body: Iterable[str], related: str) -> tuple[str, str]:
    lines = [
        f'.TH {_escape(name.upper())} {section} "" "slurmrecover {VERSION}"',
        ".nh",  # a hyphen at a line's end would read as part of an option or a key
        ".ad l",
        ".SH NAME",
        f"{_escape(name)} \\- {_escape(summary.removesuffix('.').replace('`', ''))}",
        *body,
        ".SH SEE ALSO",
        f"{_bold(related)}. {_MANUAL}",
    ]
    return f"man{section}/{name}.{section}", "\n".join(lines) + "\n"


def _overview(top: click.Context) -> Iterator[str]:
    yield from (".SH SYNOPSIS", _usage(top), ".SH OPTIONS", *_options(top), ".SH COMMANDS")
    for title, group in GROUPS.items():
        yield f".SS {title}"
        for name, summary in group.items():
            yield from (".TP", f"{_bold(f'slurmrecover-{name}')}(1)", _help(summary))


def _command(context: click.Context) -> Iterator[str]:
    yield from (".SH SYNOPSIS", _usage(context), ".SH DESCRIPTION", *_description(context))
    if options := list(_options(context)):
        yield from (".SH OPTIONS", *options)
    if below := list(_descendants(context)):
        yield ".SH COMMANDS"
    for each in below:
        yield from (f".SS {_escape(each.command_path)}", _usage(each), *_description(each), *_options(each))


def _subcommands(context: click.Context) -> dict[str, click.Context]:
    if not isinstance(group := context.command, click.Group):
        return {}
    commands = {name: group.get_command(context, name) for name in group.list_commands(context)}
    return {name: click.Context(each, context, name) for name, each in commands.items() if each and not each.hidden}


def _descendants(context: click.Context) -> Iterator[click.Context]:
    for each in _subcommands(context).values():
        yield each
        yield from _descendants(each)


def _usage(context: click.Context) -> str:
    return f"{_bold(context.command_path)} {_escape(' '.join(context.command.collect_usage_pieces(context)))}"


def _description(context: click.Context) -> Iterator[str]:
    for text in (context.command.help, context.command.epilog):
        for paragraph in filter(None, inspect.cleandoc(text or "").split("\n\n")):
            if paragraph.startswith("\b\n"):  # click's mark for lines that are not to be wrapped
                yield from (".PP", ".nf", _help(paragraph[2:]), ".fi")
            else:
                yield from (".PP", _help(" ".join(paragraph.split())))


def _options(context: click.Context) -> Iterator[str]:
    for parameter in context.command.params:
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            yield from (".TP", _bold(record[0]), _help(record[1]))


def _config() -> Iterator[str]:
    yield ".SH DESCRIPTION"
    for block in SyntaxTreeNode(_MARKDOWN.parse(_REFERENCE.read_text())).children:
        yield from _block(block)


def _block(node: SyntaxTreeNode) -> Iterator[str]:
    match node.type:
        case "heading":
            yield from [f".SH {_inline(node)}"] * (node.tag != "h1")
        case "paragraph":
            yield from (".PP", _inline(node))
        case "fence":
            yield from (".PP", ".nf", _escape(node.content.rstrip()), ".fi")
        case "bullet_list" | "ordered_list":
            for item in node.children:
                yield from (".IP \\(bu 2", _inline(item))
        case "table":  # a list, since these are too wide for a terminal. The last column is the text.
            (_, *headings, _), *rows = (map(_inline, row.children) for part in node.children for row in part.children)
            for key, *values, text in rows:
                notes = (f" ({heading.lower()}: {value})" for heading, value in zip(headings, values, strict=True))
                yield from (".TP", key + "".join(notes), text)
        case other:
            raise ValueError(f"{_REFERENCE} has a {other}, for which {__file__} needs a case.")


def _inline(node: SyntaxTreeNode) -> str:
    match node.type:
        case "text":
            return _escape(node.content)
        case "code_inline":
            return _bold(node.content)
        case "softbreak":
            return " "
        case _:
            return "".join(map(_inline, node.children))


def _help(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"\\fB\1\\fR", _escape(text))


def _bold(text: str) -> str:
    return f"\\fB{_escape(text)}\\fR"


def _escape(text: str) -> str:
    """So that roff prints what can be pasted into a shell, and takes no line for a request."""
    text = text.translate(str.maketrans({"\\": "\\e", "-": "\\-", "'": "\\(aq"}))
    return re.sub(r"[^\0-\x7f]", lambda found: f"\\[u{ord(found[0]):04X}]", re.sub(r"(?m)^\.", r"\\&.", text))


if __name__ == "__main__":
    for relative, content in pages().items():
        (path := Path(sys.argv[1], relative)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
