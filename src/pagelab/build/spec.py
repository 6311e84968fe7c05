"""A SPEC: `key=value` pairs, joined by commas, that name a build and the settings of a variant."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pagelab.base.units import GB, exact_size, parse_block_size, parse_size, short_size
from pagelab.errors import Refused, did_you_mean
from pagelab.geometry import DEFAULT_BLOCK_SIZE, DEFAULT_SEGMENT_BYTES, WAL_BLOCK_SIZES
from pagelab.pgdata.majors import READABLE_MAJORS

SETTING_NAME = r"[A-Za-z_][\w$]*(?:\.[A-Za-z_][\w$]*)*"

_MAX_BLOCKS_PER_SEGMENT = 2**31 - 1
_OWN_CONFIGURE_OPTIONS = {
    "--with-blocksize": "block=",
    "--with-wal-blocksize": "wal-block=",
    "--with-segsize": "segment=",
    "--with-segsize-blocks": "segment=",
    "--enable-cassert": "assert=on",
    "--prefix": "`pagelab builds install --prefix`",
    "CC": "cc=",
    "CFLAGS": "cflags=",
    "LDFLAGS": "ldflags=",
}
_OWN_MESON_OPTIONS = {
    "blocksize": "block=",
    "wal_blocksize": "wal-block=",
    "segsize": "segment=",
    "segsize_blocks": "segment=",
    "cassert": "assert=on",
    "c_args": "cflags=",
    "c_link_args": "ldflags=",
    **dict.fromkeys(
        ("prefix", "bindir", "libdir", "datadir", "includedir", "rpath"), "`pagelab builds install --prefix`"
    ),
}
_MESON_OPTION = re.compile(r"(?:-D|--)([\w.:-]+)(?:=(.*))?")


@dataclass(frozen=True)
class Spec:
    pg: str = ""
    source: str = ""
    patches: tuple[str, ...] = ()
    block_size: int = DEFAULT_BLOCK_SIZE
    wal_block_size: int = DEFAULT_BLOCK_SIZE
    segment_bytes: int = DEFAULT_SEGMENT_BYTES
    cpu: str = ""
    cc: str = ""
    cflags: tuple[str, ...] = ()
    ldflags: tuple[str, ...] = ()
    system: str = ""  # It is "autoconf" or "meson" if the SPEC says which.
    configure: tuple[str, ...] = ()
    meson: tuple[str, ...] = ()
    assertions: bool = False
    bindir: str = ""
    stock: str = ""
    extensions: tuple[str, ...] = ()
    make: tuple[str, ...] = ()  # These variables are passed to the extensions' makefiles.
    settings: dict[str, str] = field(default_factory=dict)
    name: str = ""

    def __str__(self) -> str:
        """Return the complete SPEC with absolute paths, so that it means the same in any directory."""
        default = Spec()
        pairs = []
        for key, (attribute, _, show) in _KEYS.items():
            value = getattr(self, attribute)
            if value != getattr(default, attribute) or (key == "block" and not (self.bindir or self.stock)):
                pairs += [f"{key}={show(item)}" for item in (value if isinstance(value, tuple) else [value])]
        return ",".join([*pairs, *(f"set.{name}={value}" for name, value in self.settings.items())])

    @property
    def uses_meson(self) -> bool:
        return self.system == "meson" or bool(self.meson)

    @property
    def meson_options(self) -> dict[str, str]:
        matches = filter(None, map(_MESON_OPTION.fullmatch, flag_words(self.meson)))
        return {match[1]: match[2] or "" for match in matches}

    @property
    def compiler_flags(self) -> list[str]:
        """Return the flags that follow the level of optimization."""
        return [*([f"-march={self.cpu}"] if self.cpu else []), *flag_words(self.cflags)]

    def build_only(self) -> "Spec":
        return replace(self, settings={}, name="")

    def without_extensions(self) -> "Spec":
        return replace(self, extensions=(), make=())


def parse_spec(*texts: str) -> Spec:
    """Parse and merge SPECs. Later ones override earlier ones, but patches, extensions and flags add up."""
    fields: dict[str, Any] = {"settings": {}}
    for text in texts:
        for key, value in _pairs(text):
            if key.startswith("set."):
                fields["settings"][key.removeprefix("set.").lower()] = value
                continue
            attribute, read, _ = _KEYS[key]
            if not value:
                raise Refused(f'"{key}=" has no value in SPEC "{text}"', hint="Give a value, or omit it.")
            is_repeatable = isinstance(getattr(Spec, attribute), tuple)
            fields[attribute] = (*fields.get(attribute, ()), read(value)) if is_repeatable else read(value)
    spec = Spec(**fields)
    _check_combination(spec)
    return spec


def flag_words(values: tuple[str, ...]) -> list[str]:
    return [word for value in values for word in shlex.split(value)]


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    known = "|".join([*map(re.escape, _KEYS), rf"set\.{SETTING_NAME}"])
    for piece in re.split(rf",\s*(?=(?:{known})\s*=)", text.strip()):
        key = piece.partition("=")[0].strip()
        # Only paths, flags, settings and labels can hold a comma.
        takes_commas = key in _FREE_TEXT_KEYS or key.startswith("set.")
        for pair in [piece] if takes_commas else filter(str.strip, piece.split(",")):
            key, has_value, value = (part.strip() for part in pair.partition("="))
            if not has_value and key[:1].isdigit():
                key, value = "block", key
            elif pair.strip() == "assert":
                value = "on"
            elif not has_value or not re.fullmatch(known, key):
                raise _unknown_key(pair, text)
            yield key, value


def _unknown_key(pair: str, text: str) -> Refused:
    key = pair.partition("=")[0].strip()
    guess = f'For a server setting, write "set.{pair}". ' if "_" in key and "=" in pair else ""
    return Refused(
        f'SPEC "{text}" has the unknown part "{pair}"',
        detail=f"A SPEC is a block size, or key=value pairs with the keys {', '.join(_KEYS)} and set.NAME.",
        hint=(guess or did_you_mean(key, list(_KEYS))) + "For example: 4k,pg=18,patch=fix.patch",
    )


def _release(value: str) -> str:
    if not re.fullmatch(r"\d{2}(\.\d{1,2})?", value):
        raise Refused(
            f'"{value}" is not a release of PostgreSQL',
            hint="Write it like 18 or 18.6. For a development version, use source=REPO@REV.",
        )
    return value


def _path(value: str) -> str:
    return os.path.abspath(os.path.expanduser(value))


def _source(value: str) -> str:
    if "://" in value or re.match(r"[\w.-]+@[\w.-]+:", value):
        return value
    location, revision = split_revision(value)
    return _path(location) + (f"@{revision}" if revision else "")


def split_revision(source: str) -> tuple[str, str]:
    """Split REPO@REV, where either part may contain an @ of its own."""
    if os.path.exists(os.path.expanduser(source)) or "@" not in source:
        return source, ""
    for at in re.finditer("@", source):
        if os.path.isdir(os.path.expanduser(source[: at.start()])):
            return source[: at.start()], source[at.end() :]
    location, _, revision = source.rpartition("@")
    return location, revision


def _flags(value: str) -> str:
    try:
        shlex.split(value)
    except ValueError:
        raise Refused(f"the flags {value} have an unclosed quote", hint="Add the closing quote.") from None
    return value


def _configure(value: str) -> str:
    for word in shlex.split(_flags(value)):
        if replacement := _OWN_CONFIGURE_OPTIONS.get(word.partition("=")[0]):
            raise Refused(f'"{word}" cannot be given through configure=', hint=f"Use {replacement} instead.")
    return value


def _meson(value: str) -> str:
    for word in shlex.split(_flags(value)):
        if not (option := _MESON_OPTION.fullmatch(word)):
            hint = "Write each option as one word, such as meson=-Dllvm=enabled -Dbuildtype=release."
            raise Refused(f'"{word}" is not an option of meson', hint=hint)
        if replacement := _OWN_MESON_OPTIONS.get(option[1]):
            raise Refused(f'"{word}" cannot be given through meson=', hint=f"Use {replacement} instead.")
    return value


def _system(value: str) -> str:
    if value not in ("autoconf", "meson"):
        raise Refused(f'"{value}" is not a build system', hint="Write build=autoconf or build=meson.")
    return value


def _cpu(value: str) -> str:
    if not re.fullmatch(r"[\w.+-]+", value):
        raise Refused(f'"{value}" is not a processor level', hint="Try x86-64-v3, armv8.1-a or native.")
    return value


def _switch(value: str) -> bool:
    if value.lower() not in ("on", "true", "yes", "1", "off", "false", "no", "0"):
        raise Refused(f'"{value}" is not a valid value for assert=', hint="Write assert=on or assert=off.")
    return value.lower() in ("on", "true", "yes", "1")


def _check_combination(spec: Spec) -> None:
    if spec.bindir or spec.stock:
        given = "bindir" if spec.bindir else "stock"
        bare = Spec(bindir=spec.bindir) if spec.bindir else Spec(stock=spec.stock)
        if spec.build_only().without_extensions() != bare:
            raise Refused(
                f'SPEC "{spec}" has build options, but {given}= is a ready-made installation',
                hint=f"With {given}=, use only extension=, make=, set.NAME= and name=.",
            )
    if spec.uses_meson and (spec.configure or spec.system == "autoconf"):
        raise Refused(
            f'SPEC "{spec}" asks for both build systems',
            hint="Use configure= with build=autoconf, and meson= with build=meson.",
        )
    if spec.pg and not spec.source and int(spec.pg.partition(".")[0]) < READABLE_MAJORS[0]:
        raise Refused(
            f"pagelab does not build release {spec.pg}",
            hint=f"Choose {READABLE_MAJORS[0]} or later. For a development version, use source=REPO@REV.",
        )
    blocks, remainder = divmod(spec.segment_bytes, spec.block_size)
    if remainder or not 0 < blocks <= _MAX_BLOCKS_PER_SEGMENT:
        raise Refused(
            f"a segment of {exact_size(spec.segment_bytes)} is not valid",
            hint="Give a whole number of blocks below 2^31, such as segment=16GB.",
        )


# Each key's attribute of Spec, and how its value is read and written.
_KEYS: dict[str, tuple[str, Callable[[str], Any], Callable[[Any], str]]] = {
    "pg": ("pg", _release, str),
    "source": ("source", _source, str),
    "block": ("block_size", parse_block_size, short_size),
    "wal-block": ("wal_block_size", lambda value: parse_block_size(value, WAL_BLOCK_SIZES), short_size),
    "segment": ("segment_bytes", lambda value: parse_size(value, bare_unit=GB), exact_size),
    "patch": ("patches", _path, str),
    "cpu": ("cpu", _cpu, str),
    "cc": ("cc", lambda value: _path(value) if Path(value).name != value else value, str),
    "cflags": ("cflags", _flags, str),
    "ldflags": ("ldflags", _flags, str),
    "build": ("system", _system, str),
    "configure": ("configure", _configure, str),
    "meson": ("meson", _meson, str),
    "assert": ("assertions", _switch, lambda _: "on"),
    "bindir": ("bindir", _path, str),
    "stock": ("stock", _release, str),
    "extension": ("extensions", _path, str),
    "make": ("make", _flags, str),
    "name": ("name", str, str),
}
_FREE_TEXT_KEYS = (
    "source",
    "patch",
    "cflags",
    "ldflags",
    "configure",
    "meson",
    "bindir",
    "extension",
    "make",
    "name",
)
