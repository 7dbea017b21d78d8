"""The handlers of a gRPC server's methods."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

Handler = Callable[[Any, Any], Awaitable[Any]]
H = TypeVar("H", bound=Handler)


class Method(NamedTuple):
    handler: Handler
    # A call that is not read-only is logged, and runs to its end even if its client goes away.
    read_only: bool


class Registry:
    """Decorate a handler with `read` or `change`, and it serves the gRPC method of the same name."""

    def __init__(self) -> None:
        self.methods: dict[str, Method] = {}

    def read(self, handler: H) -> H:
        self.methods[handler.__name__] = Method(handler, read_only=True)
        return handler

    def change(self, handler: H) -> H:
        self.methods[handler.__name__] = Method(handler, read_only=False)
        return handler
