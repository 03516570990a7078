"""The errors that a user can cause or fix. Each message names the cause and the remedy."""


class SkyError(Exception):
    """An expected failure. It is shown as one message, never as a traceback."""

    kind = "SkyError"  # The kind names the error on the wire, so it never changes.
    exit_code = 1

    def __reduce__(self) -> tuple[object, ...]:
        """By default, `copy` and `pickle` would pass the message to a constructor that may take other arguments."""
        return _without_init, (type(self), *self.args), vars(self)


def _without_init(kind: type[SkyError], *arguments: object) -> SkyError:
    return kind.__new__(kind, *arguments)


class InvalidInputError(SkyError, ValueError):
    """A task, a configuration file or an argument cannot be understood."""

    kind = "InvalidInputError"


class ResourcesUnavailableError(SkyError):
    """Nothing that can be reached fits the request."""

    kind = "ResourcesUnavailableError"


class ClusterNotFoundError(SkyError, ValueError):
    """No cluster has that name."""

    kind = "ClusterNotFoundError"


class ClusterNotUpError(SkyError):
    """The cluster exists but cannot take the request now."""

    kind = "ClusterNotUpError"


class HostUnreachableError(SkyError):
    """A host did not answer, or refused the login. It may still be running."""

    kind = "HostUnreachableError"


class JobNotFoundError(SkyError):
    """The cluster has no such job."""

    kind = "JobNotFoundError"
    exit_code = 102


def error_of_kind(kind: str, message: str) -> SkyError:
    """Returns the error that another process reported. A kind from a newer release becomes a plain SkyError."""
    known = (
        InvalidInputError,
        ResourcesUnavailableError,
        ClusterNotFoundError,
        ClusterNotUpError,
        HostUnreachableError,
        JobNotFoundError,
    )
    return next((error for error in known if error.kind == kind), SkyError)(message)
