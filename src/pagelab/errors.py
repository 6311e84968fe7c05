"""The one family of errors. Each says what happened, why, and what to do."""


class PagelabError(Exception):
    """The work was started and could not be finished."""

    exit_status = 1

    def __init__(self, message: str, *, detail: str = "", hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.detail = detail
        self.hint = hint

    def __str__(self) -> str:
        parts = (self.message, self.detail and f"detail: {self.detail}", self.hint and f"hint: {self.hint}")
        return "\n".join(part for part in parts if part)


class Refused(PagelabError):
    """Bad usage or input. Nothing was changed."""

    exit_status = 2


class Corrupt(PagelabError):
    """A file of a cluster is not what PostgreSQL would have written."""


class BuildFailed(PagelabError):
    """PostgreSQL or an extension did not compile."""


class ServerFailed(PagelabError):
    """A server or one of its programs did not do what it was asked."""


def from_os_error(error: OSError) -> PagelabError:
    """Word an unforeseen failure of the operating system like any other error."""
    subject = f'cannot use "{error.filename}"' if error.filename else "a system call failed"
    hint = "Check the path, its permissions and the free disk space, then run the command again."
    return PagelabError(subject, detail=f"{error.strerror or error}.", hint=hint)


def unreadable(path: object, error: OSError) -> Refused:
    """Of a cluster's file."""
    hint = "Run the command as the cluster's owner, or as root."
    return Refused(f'cannot read "{path}"', detail=f"{error.strerror}.", hint=hint)


def did_you_mean(word: str, choices: "list[str] | tuple[str, ...]") -> str:
    """A sentence that offers the nearest choice, followed by a space; empty if none is near."""
    import difflib  # Too slow to import on the dispatch path.

    nearest = difflib.get_close_matches(word, choices, n=1)
    return f'Did you mean "{nearest[0]}"? ' if nearest else ""
