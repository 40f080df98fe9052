"""Who is at fault. Only `BadCandidate` blames the model; any exception not listed here is a bug of ours."""


class InterlockError(Exception):
    """A failure whose message names the cause and says what to change."""


class BadCandidate(InterlockError):
    """The candidate is at fault, and is quarantined."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class Incomplete(BadCandidate):
    """A file is missing or cut short. It may still be on its way, so the inbox waits before it refuses."""


class BadEnvironment(InterlockError):
    """The machine or the slot's data is at fault: the candidate waits, and the operator is told."""


class BadConfig(InterlockError):
    """A file or an argument that a person wrote is wrong."""


class Refused(InterlockError):
    """A request that is well formed, and not allowed now."""
