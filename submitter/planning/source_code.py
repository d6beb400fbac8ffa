"""Digests the user's own code that a function depends on, without importing or running any of it."""

from __future__ import annotations

import ast
import os
import re
import sys
import sysconfig
import time
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from hashlib import sha256
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec, resolve_name
from typing import NamedTuple

from ..names import suggest

IMPORTERS = frozenset({"import_module", "__import__"})
_DYNAMIC = IMPORTERS | {"globals", "locals", "vars", "eval", "exec", "sys.modules", "__globals__", "f_globals"}
_MAIN_TESTS = ("__name__ == '__main__'", "'__main__' == __name__")
_SUFFIXES = (*EXTENSION_SUFFIXES, ".py", ".pyc")
_SETTLED_NS = 3 * 10**9
_Stamps = dict[str, tuple[int, ...]]


class Sources(NamedTuple):
    digest: str
    """Short hex, or "" if the module is not one of the user's own."""
    files: dict[str, str]
    """The SHA-256 of each file that went into the digest, by absolute path."""


def read_sources(module: str, name: str | None, search_path: Sequence[str]) -> Sources:
    """Digest what `name` needs of a module, and the user's modules that this imports.

    With the name "*", all but the `__main__` block counts, as for an imported module. With None, that counts too.
    Raises ValueError for a syntax error, or if the module certainly does not define the name.
    """
    digest, files = _reader(module, name and name.partition(".")[0], tuple(map(os.path.abspath, search_path))).read()
    return Sources(digest, dict(files))


def is_findable(module: str, search_path: Sequence[str]) -> bool:
    """Tell whether the top-level module exists on the search path or for this interpreter."""
    top = module.partition(".")[0]
    return bool(top) and (any(_locate(top, search_path, {})) or top in sys.modules or find_spec(top) is not None)


def imported_modules(module: str, names: Iterable[str], package: str) -> list[str]:
    """List the modules that `from module import names` may load. Leading dots start from the package."""
    with suppress(ImportError):
        if re.fullmatch(r"[\w.]+", module):
            return [module := resolve_name(module, package), *(f"{module}.{name}" for name in names)]
    return []


class _Reader:
    """Follows a module's imports, and keeps the result until a file or folder that it looked at changes."""

    def __init__(self, module: str, name: str | None, search_path: Sequence[str]) -> None:
        self._start, self._search_path = (module, name), search_path
        self._kept: tuple[Sources, _Stamps] | None = None

    def read(self) -> Sources:
        if not (kept := self._kept) or any(_stamp(path) != stamp for path, stamp in kept[1].items()):
            # Within one tick of the file system's clock, a second edit would leave the same stamp.
            settled = time.time_ns() - _SETTLED_NS
            stamps: _Stamps = {}
            kept = self._follow(stamps), stamps
            self._kept = kept if all(stamp[0] < settled for stamp in stamps.values()) else None
        return kept[0]

    def _follow(self, stamps: _Stamps) -> Sources:
        @cache
        def find(module: str) -> tuple[str, list[str]]:
            if module.partition(".")[0] in ("", "submitter", "submitter_plugins", *sys.builtin_module_names):
                return "", []
            parent = module.rpartition(".")[0]
            path, folders = _locate(module, find(parent)[1] if parent else self._search_path, stamps)
            return ("", []) if path and not _is_own(path) else (path, folders)

        files: dict[str, str] = {}
        parts: set[tuple[str, str]] = set()
        uses, seen = [self._start], {self._start}
        for module, name in uses:
            path, folders = find(module)
            imports = [parent := module.rpartition(".")[0]]
            if path:
                stamps.setdefault(path, _stamp(path))
                with open(path, "rb") as file:
                    files[path] = digest = sha256(source := file.read()).hexdigest()
                if path.endswith(".py"):
                    digest, more, defined = _analyse(source, path, module if folders else parent, name)
                    if name and defined is not None and not any(find(f"{module}.{name}")):
                        raise ValueError(f"{path} does not define {name!r}. {suggest(name, defined)}")
                    imports += more
                parts.add((module, digest))
            uses += sorted(new := {(other, "*") for other in imports} - seen)
            seen |= new
        return Sources(sha256(repr(sorted(parts)).encode()).hexdigest()[:16] if parts else "", files)


_reader = lru_cache(maxsize=1024)(_Reader)


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return (0,)
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def _locate(module: str, folders: Sequence[str], stamps: _Stamps) -> tuple[str, list[str]]:
    """Return a module's file and its submodules' folders. Python's own finders would use stale listings."""
    portions = []
    for folder in folders:
        stamps.setdefault(folder, _stamp(folder))
        stems: dict[str, list[str]] = {(base := os.path.join(folder, module.rpartition(".")[2])): []}
        if os.path.isdir(base):
            stamps.setdefault(base, _stamp(base))
            portions.append(base)
            stems = {f"{base}/__init__": [base], **stems}
        for stem, inside in stems.items():
            if path := next((stem + suffix for suffix in _SUFFIXES if os.path.isfile(stem + suffix)), ""):
                return path, inside
    # `pip install -e` may install a finder instead of extending the path. Other finders may run anything.
    for finder in sys.meta_path:
        is_editable = getattr(finder, "__module__", "").startswith(("__editable__", "editables."))
        if (
            is_editable
            and "." not in module
            and not portions
            and (spec := finder.find_spec(module, None))
            and spec.origin
        ):
            return spec.origin, list(spec.submodule_search_locations or ())
    return "", portions


@lru_cache(maxsize=4096)
def _is_own(path: str) -> bool:
    folder = f"{os.path.realpath(os.path.dirname(path))}/"
    standard = tuple(f"{os.path.realpath(sysconfig.get_path(name))}/" for name in ("stdlib", "platstdlib"))
    return not folder.startswith(standard) and "/site-packages/" not in folder and "/dist-packages/" not in folder


@lru_cache(maxsize=1024)
def _analyse(source: bytes, path: str, package: str, name: str | None) -> tuple[str, list[str], list[str] | None]:
    """Return the digest and imports of the code that counts and, if `name` is missing, the names that are there."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            whole = ast.parse(source, path).body
    except (SyntaxError, ValueError) as error:
        line, cause = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise ValueError(f"{path}, line {line}: {cause}. Fix this syntax error.") from error
    body = [part for statement in whole for part in _on_import(statement)]
    nodes = _walk(body) if name in (None, "*") else _reachable(body, name)
    if (is_dynamic := bool(_mentioned(nodes) & _DYNAMIC)) or name is None:
        nodes = _walk(whole)
    names = _mentioned(nodes)
    imports_by_text = names & IMPORTERS or ("__all__" in names and path.endswith("/__init__.py"))
    imports: list[str] = []
    for node in nodes:
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += imported_modules("." * node.level + (node.module or ""), [a.name for a in node.names], package)
        elif imports_by_text and isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            imports += imported_modules(text, (), package) + imported_modules(f".{text}", (), package)
    defined = _defined(body)
    may_exist = is_dynamic or name in (None, "*") or not defined.isdisjoint({name, "*", "__getattr__"})
    digest = sha256(ascii([_describe(node) for node in nodes]).encode()).hexdigest()
    return digest, imports, None if may_exist else sorted(defined)


def _on_import(statement: ast.stmt) -> list[ast.stmt]:
    is_main = isinstance(statement, ast.If) and ast.unparse(statement.test) in _MAIN_TESTS
    return statement.orelse if is_main and isinstance(statement, ast.If) else [statement]


def _walk(statements: Iterable[ast.AST]) -> list[ast.AST]:
    return [node for statement in statements for node in ast.walk(statement)]


def _reachable(body: list[ast.stmt], name: str | None) -> list[ast.AST]:
    """Walk through the statements, leaving out the functions that nothing leads to."""
    unused = {statement: function for statement in body if (function := _plain_function(statement))}
    added, names = [statement for statement in body if statement not in unused], {name, "__getattr__"}
    while True:
        names |= _mentioned(_walk(added))
        if not (added := [statement for statement in list(unused) if unused[statement] in names]):
            return _walk(statement for statement in body if statement not in unused)
        unused = {statement: function for statement, function in unused.items() if function not in names}


def _plain_function(statement: ast.stmt) -> str:
    """Return the name of a function whose definition runs no code, or "" for any other statement."""
    if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef) or statement.decorator_list:
        return ""
    signature = _walk(filter(None, [statement.args, statement.returns]))
    return "" if any(isinstance(node, ast.Call | ast.NamedExpr) for node in signature) else statement.name


def _mentioned(nodes: list[ast.AST]) -> set[str]:
    """Collect the variables, and the attributes and imports that look names up, unlike `model.eval()`."""
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner = getattr(node.value, "id", "")
            names.add(node.attr if node.attr in _DYNAMIC - {"eval"} or owner == "builtins" else f"{owner}.{node.attr}")
        elif isinstance(node, ast.ImportFrom):
            names |= _DYNAMIC & {name for alias in node.names for name in (alias.name, f"{node.module}.{alias.name}")}
        elif isinstance(node, ast.alias) and node.name == "sys" and node.asname:
            names.add("sys.modules")
    return names


def _defined(body: list[ast.stmt]) -> set[str]:
    """Collect every name that the module may bind, and "*" for a star import."""
    names = {name for node in _walk(body) if isinstance(node, ast.Global) for name in node.names}
    nodes: list[ast.AST] = list(body)
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(name := getattr(node, "asname", None) or getattr(node, "name", None), str):
            names.add(name.partition(".")[0])
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            nodes += ast.iter_child_nodes(node)
    return names


def _describe(node: ast.AST) -> list[object]:
    """Describe one node without its children. `ast.dump` overflows the stack on a long expression."""
    fields = [(name, value if isinstance(value, list) else [value]) for name, value in ast.iter_fields(node)]
    shapes = [(name, ["node" if isinstance(v, ast.AST) else ascii(v) for v in values]) for name, values in fields]
    return [type(node).__name__, *(shape for shape in shapes if shape[1] not in ([], ["None"]))]
