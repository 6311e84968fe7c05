"""pagelab's errors. Each says what happened, why, and what to do."""


class PagelabError(Exception):
    """The work was started and could not be finished."""

    exit_status = 1

    def __init__(self, message: str, *, detail: str = "", hint: str = "") -> None:
        self.message = _without_passwords(message)
        self.detail = _without_passwords(detail)
        self.hint = hint
        super().__init__(self.message)

    def __str__(self) -> str:
        parts = (self.message, self.detail and f"detail: {self.detail}", self.hint and f"hint: {self.hint}")
        return "\n".join(part for part in parts if part)


class Refused(PagelabError):
    """The usage or the input was bad, and nothing was changed."""

    exit_status = 2


class Corrupt(PagelabError):
    """A file of a cluster is not what PostgreSQL would have written."""


class BuildFailed(PagelabError):
    """PostgreSQL or an extension did not compile."""


class ServerFailed(PagelabError):
    """A server or one of its programs did not do what it was asked."""


def _without_passwords(text: str) -> str:
    """An error may quote a connection string that was given where a path or another word belongs."""
    import re  # Too slow to import on the dispatch path.

    text = re.sub(r"(\w:/+[^/\s:]*:)(?!\d+/)\S*@", r"\1***@", text)
    return re.sub(r"""(?i)(password\s*=\s*)(?:'(?:[^'\\]|\\.)*'|\S*[^\s",])""", r"\1***", text)


def from_os_error(error: OSError) -> PagelabError:
    """Turn an unexpected error of the operating system into a PagelabError."""
    subject = f'cannot use "{error.filename}"' if error.filename else "a system call failed"
    hint = "Check the path, its permissions and the free disk space, then run the command again."
    return PagelabError(subject, detail=f"{error.strerror or error}.", hint=hint)


def unreadable(path: object, error: OSError) -> Refused:
    """Return the error for a cluster's file that cannot be read."""
    hint = "Run the command as the cluster's owner, or as root."
    return Refused(f'cannot read "{path}"', detail=f"{error.strerror}.", hint=hint)


def did_you_mean(word: str, choices: "list[str] | tuple[str, ...]") -> str:
    """Return a sentence that suggests the nearest choice, followed by a space, or "" if none is near."""
    import difflib  # Too slow to import on the dispatch path.

    nearest = difflib.get_close_matches(word, choices, n=1)
    return f'Did you mean "{nearest[0]}"? ' if nearest else ""
