"""How a command ends when it cannot do its work."""

FAILED = 1
MISUSED = 2
UNREACHABLE = 3


class CommandError(Exception):
    """Shown as one message, with no traceback."""

    def __init__(self, message: str, exit_code: int = FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code
