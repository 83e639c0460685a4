"""Repeats a rank's imports, in its order and under its variables, and finds those that must not be done early.

A module that must not is *late*, as is every module that imports it. After finding one, the process is of no use,
since half of that import has run. It goes on only to find the others, and the next attempt leaves them all out.
"""

import contextlib
import importlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

from ...system import memory
from .. import process
from . import frameworks, modules, side_effects
from .effects import Effects
from .environment import PER_TASK, Reads
from .guard import Guard
from .modules import root_of
from .own_files import read_own_files
from .preloaded import Imports, NoStandbyError, Package
from .user_code import Before, names_used_on_import

_SLEEP_FOR_EACH_WAIT = 2
_LEAST_ROOM, _MODULES_BETWEEN_LOOKS = 256 << 20, 200


class _LateError(BaseException):
    pass


class Preloader:
    def __init__(self, plan: dict[str, Any], tell: Callable[..., None], on_gpu: Callable[[], None]) -> None:
        self.late: set[str] = set(plan["late"])
        self.causes: list[str] = []
        self.is_spoilt = False
        self._plan, self._tell, self._on_gpu = plan, tell, on_gpu
        self._first, self._cpus = dict(os.environ), sorted(os.sched_getaffinity(0))
        self._imports = Imports(self._first | plan["per_task"])
        self._own_roots, self._user_code = read_own_files(plan, self._imports)
        self._roots = {root_of(each) for each in plan["imports"] if isinstance(each, str)}
        self._entry, self._before, self._patched = "", Before(), list[tuple[str, str]]()
        self._importing: list[str] = []
        self._importers: dict[str, set[str]] = defaultdict(set)
        self._recorded: dict[str, str | None] = {}
        self._unsure: frozenset[str] = frozenset()
        self._waited, self._count = _time_in_run_queue(), 0
        self._reads = Reads()
        self._reads.watch(self._imports.environment)
        self.effects = Effects(self._imports, self._reads, self._package)
        while os.dup(0) < side_effects.FIRST_LIBRARY_FILE - 1:
            pass

    def run(self) -> Imports:
        machinery: Any = sys.modules["_frozen_importlib"]
        load, path, folder = machinery._load_unlocked, sys.path[:], os.getcwd()
        machinery._load_unlocked = partial(self._load, load)
        guard = Guard(self._look, self._refuse)
        with self.effects.intercepting():
            for entry in self._plan["imports"]:
                if isinstance(entry, dict):
                    self._follow(**entry)
                elif entry not in sys.modules and root_of(entry) not in self._own_roots:
                    self._import(entry)
        machinery._load_unlocked, sys.path[:] = load, path
        guard.close()
        for file in sorted(filter(lambda each: not os.path.isdir(each), guard.read)):
            self._imports.note_file(file)
        os.chdir(folder)
        self._reads.close()
        self._check_memory()
        self._note_uses()
        self.late = modules.reachable(self.late, self._importers)
        return self._imports

    def _follow(self, environment: dict[str, str | None], path: list[str], folder: str, cpus: int) -> None:
        """Sets what the script had set by now. What it has computed may come out otherwise in the next launch."""
        now = self._reads.now()
        wanted = {name: self._first.get(name) for name in self._recorded} | environment
        new = {name: value for name, value in wanted.items() if now.get(name) != value and not PER_TASK(name)}
        process.change_environment(new)
        sys.path[:] = path + [each for each in self._imports.added_paths if each not in path]
        for each in filter(lambda each: each.endswith("-packages"), path):
            self._imports.note_file(each)  # which changes when a package is installed
        with contextlib.suppress(OSError):
            os.chdir(folder)
        os.sched_setaffinity(0, self._cpus[:cpus])
        self._recorded, self._unsure = environment, self._unsure.difference(new)
        self._distrust({name for name in new.keys() & environment if not self._user_code.is_constant(name, new[name])})

    def _distrust(self, names: set[str]) -> None:
        """One that is not set gets a value, or native code could ask for it unseen."""
        if names:
            now = self._reads.now()
            self._reads.watch({name: now.get(name, "1") for name in names})
        self._unsure |= names
        self.effects.note_state()
        self._reads.take()

    def _import(self, name: str) -> None:
        has_failed = name in self._importers  # as it has in the rank, and its importer has put up with that
        if name in self.late or has_failed or ("." in name and name.rpartition(".")[0] not in sys.modules):
            return
        parts, last = name.split("."), self._before._replace(has_asked_for_rank=False)
        named = (self._user_code.before.get(".".join(parts[:count])) for count in range(len(parts), 0, -1))
        self._entry, self._before, self._patched = name, next(filter(None, named), last), list(self._patches())
        self._distrust({each for each in self._before.variables - self._unsure if self._user_code.varies(each)})
        try:
            importlib.import_module(name)
        except _LateError:
            pass
        except Exception as error:
            if not (self.is_spoilt or (isinstance(error, ModuleNotFoundError) and error.name == name)):
                self.causes.append(f"{name} fails with {type(error).__name__} on import")
                self.late.add(name)
                self.is_spoilt = True

    def _load(self, load: Callable[[ModuleSpec], ModuleType], spec: ModuleSpec) -> ModuleType:
        self._look()
        name = spec.name
        self._importers[name].update(self._importing[-1:])
        self._importing.append(name)
        try:
            self._check(spec)
            before = self._state()
            self._tell(importing=self._importing)  # in case this process does not outlive that
            try:
                module = load(spec)
            finally:
                self._look()
            for deed, value in self._state().items():
                if before[deed] not in (None, value):
                    self._refuse(f"{deed} on import")
            self._check_configuration(name)
            return module
        except _LateError:
            for each in [each for each in sys.modules if each == name or each.startswith(f"{name}.")]:
                del sys.modules[each]
            raise
        finally:
            self._importing.pop()
            self._tell(importing=self._importing)

    def _state(self) -> dict[str, object]:
        return side_effects.look() | {"makes a temporary folder": self.effects.bare_folders()}

    def _check(self, spec: ModuleSpec) -> None:
        name, root = spec.name, root_of(spec.name)
        if name in self.late:
            self._refuse("")
        if name == "mpi4py.MPI":
            self._refuse("starts MPI on import")
        if root in self._own_roots or not modules.is_installed(spec):
            self._refuse(f"is one of your own files, and {self._entry} imports it")
        if self._before.has_asked_for_rank and not modules.is_standard(name):
            self._refuse("is imported by only some ranks")
        if self._user_code.replaces_modules and root not in self._roots and not modules.is_standard(name):
            self._refuse("is replaced in sys.modules by your code")
        if self._patched and isinstance(spec.loader, SourceFileLoader) and (code := spec.loader.get_code(name)):
            names = {part for each in names_used_on_import(code) for part in each.split(".")}
            for owner, attribute in self._patched:
                if {owner.rpartition(".")[2], attribute} <= names:
                    self._refuse(f"uses {owner}.{attribute}, which your code sets")
        if not modules.is_standard(name) and root not in self._imports.packages:
            self._imports.packages[root] = Package(self._recorded, self._unsure, len(os.sched_getaffinity(0)))
        if isinstance(spec.loader, ExtensionFileLoader) and root in self._imports.packages:
            self._imports.packages[root].is_native = True
        if spec.has_location and spec.origin:
            self._imports.note_file(spec.origin)
        self._count += 1
        if self._count % _MODULES_BETWEEN_LOOKS == 1:
            self._check_memory()
        self._give_way()

    def _check_configuration(self, name: str) -> None:
        for library in self._before.set_up:
            is_inside = root_of(name) == library and self._entry in self._user_code.before
            if is_inside or (root_of(name) != library and library in map(root_of, modules.used_by(name))):
                self._refuse(f"is imported after your code has set up {library}")

    def _patches(self) -> Iterator[tuple[str, str]]:
        """Those that the script can have made by now. A class's are left out, since they reach all its users."""
        for target in self._user_code.patched:
            *path, attribute = target.split(".")
            owner: object = sys.modules.get(path[0])
            for part in path[1:]:
                owner = modules.contents(owner).get(part)
            if owner is not None and not issubclass(type(owner), type):
                yield ".".join(path), attribute

    def _look(self) -> bool:
        """What has happened since the last look is the doing of the module that is running, if one is."""
        if not self._importing:
            return False
        read = self._reads.take()
        self._imports.reads[self._package() or ""] |= read
        self.effects.collect()
        if any(map(process.is_gpu, side_effects.library_files().values())):
            with contextlib.suppress(_LateError):
                self._refuse("opens a GPU on import")
            self._on_gpu()
        if read & frameworks.RANK_VARIABLES and (set_rank := frameworks.rank_setter(self._importing[-1])):
            self.effects.defer(set_rank)
            read -= frameworks.RANK_VARIABLES
        if not self.effects.collect_draws():
            self._refuse("seeds a random number generator on import")
        for name in sorted(read):
            if PER_TASK(name) or name in self._unsure:
                self._refuse(f"reads {name} on import")
        return True

    def _refuse(self, why: str) -> NoReturn:
        if why and self._importing[-1] not in self.late:
            culprit = next((each for each in reversed(self._importing) if not modules.is_standard(each)), self._entry)
            self.causes.append(f"{culprit} {why}")
        self.late.update(self._importing)
        self.is_spoilt = True
        raise _LateError

    def _package(self) -> str | None:
        installed = (root_of(each) for each in reversed(self._importing) if not modules.is_standard(each))
        return next(installed, "") if self._importing else None

    def _note_uses(self) -> None:
        for name in list(sys.modules):
            for used in modules.used_by(name):
                self._importers[used].add(name)
        for used, importers in self._importers.items():
            for importer in {root_of(each) for each in importers} & self._imports.packages.keys():
                self._imports.uses[importer].add(root_of(used))

    def _check_memory(self) -> None:
        """A task that starts cold needs about as much as this process."""
        size = max(_LEAST_ROOM, int(process.status()[b"RssAnon"].split()[0]) << 10)
        if why := memory.why_no_room(size, memory.find_limits(1, environment=self._plan["slurm"]), "the imports"):
            raise NoStandbyError(f"not enough memory: {why}")

    def _give_way(self) -> None:
        """A low priority could not be raised for the ranks. So it sleeps whenever it has had to wait for a CPU."""
        if (waited := _time_in_run_queue() - self._waited) > 0.005:
            time.sleep(min(1.0, _SLEEP_FOR_EACH_WAIT * waited))
            self._waited = _time_in_run_queue()


def _time_in_run_queue() -> float:
    with contextlib.suppress(FileNotFoundError):
        return int(process.read("/proc/self/schedstat").split()[1]) / 1e9
    return 0.0
