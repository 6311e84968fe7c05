"""Get an extension's source from what a user wrote: a directory, an archive, a URL, REPO@REV or a name."""

import hashlib
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from pagelab.base.files import file_sha256
from pagelab.build.extensions.archives import unpack
from pagelab.build.extensions.compiling import Extension, find_build_system
from pagelab.build.extensions.kept import kept_in, package_for
from pagelab.build.sources.providers import Offer, configured_names, extension_providers
from pagelab.build.sources.trees import Source, directory_source, user_source
from pagelab.build.spec import split_revision
from pagelab.errors import PagelabError, Refused
from pagelab.progress import Notice, report_progress
from pagelab.registry.builds import Build

_NAME = re.compile(r"(?:(apt|pgxn):)?(\w[\w.+-]*)(?:@([\w.+~-]+))?", re.ASCII)
_CHECKSUM = "#sha256="
_OFFERS_TRIED = 3
_HINT = "Give a name, a directory, an archive, URL#sha256=CHECKSUM or REPOSITORY@REVISION."


def extension_source(directory: str | Path) -> Source:
    find_build_system(Path(directory), str(directory))
    return directory_source(Path(directory))


class Origins:
    """Finds sources, and unpacks them in `scratch`. The names that `donor` has are taken from that build."""

    def __init__(self, scratch: Path, donor: Build | None = None) -> None:
        self._scratch, self._donor = scratch, donor
        self._providers = extension_providers(scratch)
        self._found: dict[tuple[str, int], Extension] = {}

    def check(self, text: str) -> None:
        """Refuse a bad source early. A name must wait until the major version of PostgreSQL is known."""
        if not self._is_name(text):
            self.find(text, 0)

    def find(self, text: str, major: int) -> Extension:
        key = (text, major if self._is_name(text) else 0)
        if key not in self._found:
            self._found[key] = self._find(text, major)
        return self._found[key]

    def _is_name(self, text: str) -> bool:
        return (
            bool(_NAME.fullmatch(text))
            and not os.path.isfile(text)
            and not os.path.isdir(split_revision(text)[0])
        )

    def _find(self, text: str, major: int) -> Extension:
        if donated := [
            kept for kept in (kept_in(self._donor) if self._donor else ()) if kept.is_called(text)
        ]:
            return max(donated, key=lambda kept: kept.directory.stat().st_mtime_ns).as_extension()
        if self._is_name(text):
            return self._by_name(text, major)
        if os.path.isdir(text):
            directory = Path(text).resolve()
            return Extension(directory.name, replace(extension_source(text), description=str(directory)))
        location, has_checksum, checksum = text.partition(_CHECKSUM)
        if has_checksum and not re.fullmatch(r"[0-9a-fA-F]{64}", checksum):
            raise Refused(f'"{checksum}" is not a SHA-256 checksum', hint="Give its 64 hexadecimal digits.")
        if os.path.isfile(location):
            return self._from_archive(Path(location).resolve(), os.path.abspath(location), checksum)
        # An @ before the path of a URL, or of git's user@host:path, is not the start of a revision.
        if not has_checksum and "@" in re.sub(r"^\w[\w+]*://[^/]*|^[^/:]*:", "", text):
            return self._from_git(text)
        if re.search(r"^(git|ssh)://|^[^/:]+@[^/:]+:|\.git/?$", location):
            hint = "Add a tag, a branch or a full commit hash, as in REPOSITORY@v1.0."
            raise Refused("a git repository needs a revision", hint=hint)
        if re.match(r"(https?|ftp|file)://", location):
            return self._from_url(location, checksum)
        raise Refused(f'there is no source at "{text}"', hint=_HINT)

    def _by_name(self, text: str, major: int) -> Extension:
        match = _NAME.fullmatch(text)
        assert match
        chosen, name, version = match.groups()
        keys = [chosen] if chosen else [key for key in configured_names() if key in self._providers]
        failures = [] if keys else ["PAGELAB_SOURCES names neither apt nor pgxn."]
        for provider in (self._providers[key] for key in keys):
            try:
                offers = provider.offers(package_for(name), major) or provider.offers(name, major)
            except PagelabError as error:
                failures.append(f"{provider.description}: {error.message}")
                continue
            wanted = [offer for offer in offers if version in (None, offer.version)]
            if not wanted:
                others = ", ".join(offer.version for offer in offers[:10])
                failures.append(
                    f"{provider.description}: it " + (f"has only {others}" if offers else "has none")
                )
            for offer in wanted[:_OFFERS_TRIED]:  # An index can list a release that the mirror lacks.
                try:
                    archive = offer.fetch()
                except PagelabError as error:
                    failures.append(f"{provider.description}: {error.message}")
                    report_progress(Notice(f"Could not get {offer.name} {offer.version} from {failures[-1]}"))
                else:
                    return self._from_offer(offer, archive)
        raise PagelabError(
            f'cannot get the source of "{text}" for PostgreSQL {major}',
            detail="\n".join(failures),
            hint="Check the name, the network and PAGELAB_SOURCES; or give a directory, a URL or REPO@REV.",
        )

    def _from_offer(self, offer: Offer, archive: Path) -> Extension:
        report_progress(Notice(f"Got {offer.description}. {offer.caution}".strip()))
        found = self._from_archive(archive, offer.description, "")
        return found._replace(name=_file_name(offer.name), version=offer.version, caution=offer.caution)

    def _from_url(self, url: str, checksum: str) -> Extension:
        from pagelab.build.sources.providers.download import download, without_secrets

        if re.match(r"\w+://[^/]*@", url):
            raise Refused(
                "a URL cannot have a user or a password", hint="Download the file, and give its path."
            )
        shown = without_secrets(url)
        content = download(url, f"Downloading {shown}")
        actual = hashlib.sha256(content).hexdigest()
        if not checksum:
            raise Refused(
                f"{shown} needs a checksum",
                detail="Building it runs its code, and so does every server that loads it.",
                hint=f"If its publisher gives this SHA-256, add it to the URL: {_CHECKSUM}{actual}",
            )
        archive = self._scratch / actual
        archive.write_bytes(content)
        return self._from_archive(archive, shown, checksum)

    def _from_archive(self, archive: Path, origin: str, checksum: str) -> Extension:
        actual = file_sha256(archive)
        if checksum and checksum.lower() != actual:
            raise Refused(
                f"{origin} has the checksum {actual}, not {checksum}",
                hint="Check both against what its publisher gives. Nothing was installed.",
            )
        tree = unpack(archive, self._scratch / f"tree-{len(self._found)}", origin)
        stem = re.sub(r"(\.orig)?\.(zip|tgz|tar(\.\w+)?)$", "", unquote(origin.rpartition("/")[2]))
        # The archive of a tag is often named v1.0.tar.gz, and only its top directory has the project's name.
        names = [re.sub(r"(^|[-_])(v|ver_|REL_?)?\d[\w.+-]*$", "", name) for name in (stem, tree.name)]
        return _from_tree(tree, names[0] or names[1], actual, f"{origin}, SHA-256 {actual}")

    def _from_git(self, text: str) -> Extension:
        from pagelab.build.sources.providers.download import without_secrets

        location, revision = split_revision(text)
        shown, tree = without_secrets(location), self._scratch / f"tree-{len(self._found)}"
        if not revision:
            raise Refused(f'"{shown}@" has no revision', hint=_HINT)
        if os.path.isdir(location):
            location = shown = os.path.abspath(location)
        try:
            source = user_source(f"{location}@{revision}")
            source.copy_to(tree)
        except Refused as error:
            raise Refused(
                f'cannot get revision "{revision}" of "{shown}"',
                detail=(error.detail or error.message).replace(location, shown),
                hint="Check the repository, and give a tag, a branch or a full commit hash.",
            ) from None
        name = re.split(r"[/:]", re.sub(r"/?\.git$", "", shown.rstrip("/")))[-1]
        return _from_tree(tree, name, source.identity, f"{shown}, {source.description}")


def _from_tree(tree: Path, name: str, identity: str, description: str) -> Extension:
    find_build_system(tree, description)
    source = Source(
        identity,
        description,
        lambda copy: shutil.copytree(tree, copy, symlinks=True),
        lambda file: (tree / file).read_bytes(),
    )
    return Extension(_file_name(name), source)


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.+-]", "_", name).strip(".") or "extension"
