"""Decodes names from a database's encoding, and parses the names that users type."""

import re
import string

# The server encodings by number, each with Python's codec. Undecodable bytes are kept as os.fsdecode would.
ENCODINGS = (
    ("SQL_ASCII", "utf-8"),
    ("EUC_JP", "euc_jp"),
    ("EUC_CN", "gb2312"),
    ("EUC_KR", "euc_kr"),
    ("EUC_TW", "ascii"),
    ("EUC_JIS_2004", "euc_jis_2004"),
    ("UTF8", "utf-8"),
    ("MULE_INTERNAL", "ascii"),
    *((f"LATIN{number}", f"latin{number}") for number in range(1, 11)),
    *((f"WIN{number}", f"cp{number}") for number in (1256, 1258, 866, 874)),
    ("KOI8R", "koi8_r"),
    *((f"WIN{number}", f"cp{number}") for number in (1251, 1252)),
    *((f"ISO_8859_{number}", f"iso8859_{number}") for number in (5, 6, 7, 8)),
    *((f"WIN{number}", f"cp{number}") for number in (1250, 1253, 1254, 1255, 1257)),
    ("KOI8U", "koi8_u"),
)

_CODECS = dict(ENCODINGS)
_IDENTIFIER = r'"(?:[^"]|"")+"|[^".\s]+'
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def decode_name(raw: bytes, encoding: str = "UTF8") -> str:
    return raw.partition(b"\0")[0].decode(_CODECS[encoding], "surrogateescape")


def encode_name(name: str, encoding: str = "UTF8") -> bytes:
    return name.encode(_CODECS[encoding], "surrogateescape")


def quoted(name: str) -> str:
    """Put the name in double quotes if SQL would fold or split it."""
    is_plain = re.fullmatch(r"[a-z_\x80-\U0010ffff][a-z0-9_$\x80-\U0010ffff]*", name)
    return name if is_plain else '"' + name.replace('"', '""') + '"'


def parse_sql_name(text: str) -> tuple[str | None, str] | None:
    """Return the schema, if there is one, and the name, as SQL would read them."""
    match = re.fullmatch(rf"(?:({_IDENTIFIER})\.)?({_IDENTIFIER})", text)
    return match and (match[1] and _unquoted(match[1]), _unquoted(match[2]))


def _unquoted(identifier: str) -> str:
    if identifier.startswith('"'):
        return identifier[1:-1].replace('""', '"')
    return identifier.translate(_LOWER_CASE)
