"""Extract patches from mail, undoing its transfer encodings, line ends and format=flowed.

The email package is slow to import, so it is imported on first use.
"""

import re

from pagelab.text.user_files import as_utf8

_MAIL_START = rb"(?m)^(?=From \S+ +\w{3} \w{3} +\d)"
_SIGNATURE_MARK = b"-- "


def split_mails(raw: bytes, what: str) -> list[bytes]:
    """Return the mails of an mbox. Any other text counts as one mail. Errors call it `what`."""
    return re.split(_MAIL_START, _as_unix_text(raw, what))


def subject_of(mail: bytes) -> str:
    import email.policy

    text = mail.partition(b"\n\n")[0].decode(errors="replace")
    headers = email.message_from_string(text, policy=email.policy.default)
    return re.sub(r"^(\[[^]]*\]\s*)+", "", str(headers.get("Subject", "")))


def bodies_of(mail: bytes) -> list[bytes]:
    """Return the decoded body and attachments of a MIME mail. Any other text is returned as it is."""
    headers = mail.partition(b"\n\n")[0]
    if not re.search(rb"(?mi)^(MIME-Version|Content-Transfer-Encoding):", headers):
        return [mail]
    import email

    bodies = []
    for part in email.message_from_bytes(mail).walk():
        payload = part.get_payload(decode=True)
        if isinstance(payload, bytes) and part.get_content_subtype() != "html":
            body = _as_unix_text(payload, f'attachment "{part.get_filename("")}"')
            if str(part.get_param("format")).lower() == "flowed":
                body = _unflowed(body, deletes_space=str(part.get_param("delsp")).lower() == "yes")
            bodies.append(body)
    return bodies


def _unflowed(body: bytes, *, deletes_space: bool) -> bytes:
    """Decode format=flowed (RFC 3676): drop a leading space, and join a line that ends in one to the next."""
    lines = []
    for line in body.splitlines():
        line = line.removeprefix(b" ")
        is_continued = line.endswith(b" ") and line.strip() and line != _SIGNATURE_MARK
        lines.append(line[: len(line) - deletes_space] if is_continued else line + b"\n")
    return b"".join(lines)


def _as_unix_text(raw: bytes, what: str) -> bytes:
    text = b"".join(as_utf8([raw], what)).replace(b"\r\n", b"\n")
    return text if text.endswith(b"\n") else text + b"\n"
