"""Tells the user's own modules from installed ones, among those that a rank has imported."""

import os
import sys
from typing import Any

from .. import process
from . import modules
from .modules import root_of
from .preloaded import Imports, NoStandbyError
from .user_code import UserCode


def read_own_files(plan: dict[str, Any], imports: Imports) -> tuple[set[str], UserCode]:
    """Returns the top-level names that are the user's, and what their files do."""
    module, script = process.program()
    # The package of an installed program is its user's too, whose imports may well do more than define names.
    roots = {root_of(module)} - {"torch"}
    is_installed = os.path.dirname(script) == os.path.dirname(sys.executable)
    files, first_path = {"__main__": script} if os.path.isfile(script) else {}, sys.path[:]
    for entry in [*plan["imports"], *filter(None, [module, module and f"{module}.__main__"])]:
        if isinstance(entry, dict):
            sys.path[:] = entry["path"]
            continue
        if "." not in entry and (spec := modules.find(entry)):
            if is_installed and not modules.is_standard(entry):
                is_installed, roots = False, roots | {entry} - {"torch"}
            if not modules.is_installed(spec):
                if entry in sys.modules:
                    raise NoStandbyError(f"{spec.origin} has the same name as a standard library module")
                roots.add(entry)
        if root_of(entry) in roots and (spec := modules.find(entry)) and spec.origin:
            files[entry] = spec.origin
    sys.path[:] = first_path
    for file in files.values():
        imports.note_file(file)
        if os.stat(file).st_ctime > plan["began"]:
            raise NoStandbyError(f"{file} has changed")
    order = sorted(files, key=lambda name: (name != f"{module}.__main__", name not in ("__main__", module)))
    sources = {name: process.read(files[name]) for name in order if not files[name].endswith((".so", ".pyc"))}
    packages = {name: name if file.endswith("__init__.py") else name.rpartition(".")[0] for name, file in files.items()}
    if (code := UserCode(sources, packages)).calls_putenv:
        raise NoStandbyError("your code calls os.putenv, which a standby cannot track; assign to os.environ instead")
    return roots, code
