"""Runs steps just before or just after a module is first imported, and wraps what it defines."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Step = Callable[[], None]

_before: dict[str, list[Step]] = {}
_after: dict[str, list[Step]] = {}


def before(name: str, step: Step) -> None:
    _before.setdefault(name, []).append(step)


def after(name: str, step: Step) -> None:
    """Runs it at once if the module is there already."""
    if name in sys.modules:
        step()
    else:
        _after.setdefault(name, []).append(step)


def wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts a function in place of `owner.name`. It gets the original as its first argument."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*arguments: Any, **options: Any) -> Any:
            return wrapper(original, *arguments, **options)

        setattr(owner, name, wrapped)

    return install


class _Loader:
    """Stands in front of the real loader until the module runs, which then sees only that one."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        for step in _before.pop(spec.name, []):
            step()
        return self._real.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        self._real.exec_module(module)
        for step in _after.pop(self._spec.name, []):
            step()


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (name not in _before and name not in _after) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


sys.meta_path.insert(0, _Finder())
