"""Names for the parts that a config chooses, so that a run folder stores no code."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from srwm_smt.errors import InputError, unknown_name

Part = TypeVar("Part")


class Registry(Generic[Part]):
    """The factories of one kind of part, by name."""

    def __init__(self, kind: str, factories: Mapping[str, Callable[..., Part]]) -> None:
        self.kind, self.factories = kind, dict(factories)

    def register(self, name: str, factory: Callable[..., Part]) -> None:
        """Adds `factory`, or replaces it: a config file or a notebook cell may run twice."""
        self.factories[name] = factory

    def check(self, name: str) -> None:
        """Raises unless a factory has this name."""
        if name not in self.factories:
            raise InputError(
                f"{unknown_name(self.kind, name, self.factories)} If your own config file "
                f"registers this {self.kind}, pass that file as --config."
            )

    def parameters(self, name: str) -> Mapping[str, inspect.Parameter]:
        """Those of a factory's signature."""
        self.check(name)
        factory = self.factories[name]
        # The signature of a Flax class is that of its metaclass, which names nothing.
        return inspect.signature(
            factory.__init__ if inspect.isclass(factory) else factory
        ).parameters

    def taken(self, name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The `settings` that a factory accepts. One config section serves all factories."""
        accepted = self.parameters(name)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
        return {key: value for key, value in settings.items() if takes_all or key in accepted}

    def build(self, name: str, settings: Mapping[str, Any], **arguments: Any) -> Part:
        """Calls a factory with `arguments`, and with the `settings` that it accepts."""
        settings = self.taken(name, settings)
        for key, p in self.parameters(name).items():
            named = p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            if named and p.default is p.empty and key not in {"self", *settings, *arguments}:
                raise InputError(f"The {self.kind} {name!r} needs {key!r}, which is not set.")
        return self.factories[name](**settings, **arguments)
