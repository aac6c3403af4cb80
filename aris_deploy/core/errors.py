"""The public error classes. Each message is one line that names the cause."""


class ArisError(Exception):
    """The base class of all errors that this package raises."""


class InputError(ArisError, ValueError):
    """An invalid image, file, size or option."""


class CheckpointError(InputError):
    """A model file that is missing, corrupt or of an unsupported architecture."""


class BackendError(ArisError, RuntimeError):
    """A backend, device or precision that is unavailable or has failed."""


class KernelFaultError(BackendError):
    """A Triton kernel failed its self-check on this device."""


class NonFiniteError(ArisError, ArithmeticError):
    """The network's output contains an infinity or a NaN."""


class OutOfMemoryError(ArisError, MemoryError):
    """The host or the device has insufficient free memory."""


class BudgetError(InputError):
    """`max_memory` is below `least_bytes`, the minimum budget for the request."""

    def __init__(self, message: str, least_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


def get_first_line(error: object) -> str:
    """Return the first line of the error's message, or its type name if that is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
