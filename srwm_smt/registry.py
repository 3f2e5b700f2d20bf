"""Names for the parts that a config chooses, so that a run folder stores no code."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from srwm_smt.errors import InputError, unknown_name

Part = TypeVar("Part")


class Registry(Generic[Part]):
    """The factories of one kind of part, by name."""

    def __init__(self, kind: str, factories: Mapping[str, Callable[..., Part]]) -> None:
        self._kind = kind
        self._factories = dict(factories)

    def register(self, name: str, factory: Callable[..., Part]) -> None:
        """Adds `factory`, or replaces it: a config file or a notebook cell may run twice."""
        self._factories[name] = factory

    def check(self, name: str) -> None:
        """Raises unless a factory has this name."""
        if name not in self._factories:
            raise InputError(
                f"{unknown_name(self._kind, name, self._factories)} If your own config file "
                f"registers this {self._kind}, pass that file as --config."
            )

    def build(self, name: str, settings: Mapping[str, Any], **arguments: Any) -> Part:
        """Calls the factory with `arguments`, and with the `settings` that its signature names.

        Settings are filtered so that one config section serves every part of this kind.
        """
        self.check(name)
        factory = self._factories[name]
        # The signature of a Flax class is that of its metaclass, which names nothing.
        function = getattr(factory, "__init__") if inspect.isclass(factory) else factory  # noqa: B009
        accepted = inspect.signature(function).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
            settings = {key: value for key, value in settings.items() if key in accepted}
        given = {"self", *settings, *arguments}
        for key, p in accepted.items():
            named = p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            if named and p.default is p.empty and key not in given:
                raise InputError(f"The {self._kind} {name!r} needs {key!r}, which is not set.")
        return factory(**settings, **arguments)
