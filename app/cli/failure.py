"""How a command ends when it cannot do its work."""

FAILED = 1
MISUSED = 2
UNREACHABLE = 3

# What a field that the target does not have means on a command line.
_MISPLACED: dict[tuple[str | int, ...], str] = {
    ("attrs",): "Only an op takes --attr. In a graph, each node has its own attrs.",
    ("num_outputs",): "Only an op takes --num-outputs.",
    ("outputs",): "Only a graph or a model takes --select.",
}


class CommandError(Exception):
    """Shown as one message, with no traceback."""

    def __init__(self, message: str, exit_code: int = FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code

    @classmethod
    def at(cls, code: str, detail: str, loc: tuple[str | int, ...]) -> "CommandError":
        """A refused call, with the place in its request."""
        if code == "unknown_field" and loc in _MISPLACED:
            return cls(_MISPLACED[loc], MISUSED)
        return cls(f"{detail} (at {'.'.join(map(str, loc))})" if len(loc) > 1 else detail)


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that a name from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
