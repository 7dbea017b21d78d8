"""The one exception whose code and text are meant for a client."""

import errno


class GatewayError(Exception):
    """A refusal or failure with a known cause. `code` is a positive errno."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    @classmethod
    def internal(cls, cause: Exception) -> "GatewayError":
        """For a bug. No client takes EIO for success, and the cause's text stays in the log."""
        return cls(errno.EIO, f"Internal error ({type(cause).__name__}): see the gateway's log")


def require(condition: object, message: str, code: int = errno.EINVAL) -> None:
    if not condition:
        raise GatewayError(code, message)
