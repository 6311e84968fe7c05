"""Make a bundle of a stored run, unless it would hold something private."""

from collections.abc import Collection, Iterator
from pathlib import Path

from pagelab.base.files import require_makeable
from pagelab.errors import Refused
from pagelab.lab.bundle.archive import Bundle, File, is_bundle, write_archive
from pagelab.lab.bundle.kept_files import store_with_inputs
from pagelab.lab.bundle.manifest import Manifest
from pagelab.lab.bundle.packing import Packer
from pagelab.lab.bundle.privacy import data_in, private_parts
from pagelab.lab.runner import read_run
from pagelab.lab.runs.store import open_run

STUDY = "study"  # The name by which `allow` means the SPECs, settings and labels.
_MOST_FINDINGS = 10


def write_bundle(
    run: str | Path, path: str | Path, *, upstream: str = "", allow: Collection[str] = ()
) -> Bundle:
    """Write the run in a directory as a bundle.

    `upstream` is a commit or branch that the readers have. `allow` names files of the bundle that may go in
    although they seem private.
    """
    path, summary = Path(path), read_run(run)
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_bundle(path))):
        raise Refused(
            f'"{path}" exists, and is not a bundle', hint="Choose another name, like result.tar.gz."
        )
    if not path.parent.is_dir():
        raise Refused(f'there is no directory "{path.parent}"', hint="Choose another location.")
    require_makeable(path.parent)
    if not summary.is_complete:
        raise Refused(f'the run in "{run}" is unfinished', hint="Finish it with `pagelab run`.")
    with open_run(summary.directory) as whole, store_with_inputs(whole) as store:
        packer = Packer(summary, store, upstream)
        manifest = packer.manifest()
    _refuse_private(manifest, packer.files, allow)
    return write_archive(path, manifest, packer.files)


def _refuse_private(manifest: Manifest, files: dict[str, File], allowed: Collection[str]) -> None:
    if unknown := set(allowed) - {STUDY, *files}:
        raise Refused(
            f'the bundle has no file "{min(unknown)}"', hint="Give --allow a name that an error printed."
        )
    findings = [(name, text) for name, text in _findings(manifest, files) if name not in allowed]
    if findings:
        lines = [text for _, text in findings[:_MOST_FINDINGS]]
        lines += [f"There are {len(findings) - len(lines)} more."] * (len(findings) > len(lines))
        raise Refused(
            "the bundle would hold something private, so it was not written",
            detail="\n".join(lines),
            hint=f"Remove that and measure again. If it may be published, add --allow {findings[0][0]}",
        )


def _findings(manifest: Manifest, files: dict[str, File]) -> Iterator[tuple[str, str]]:
    for key, value in manifest.model_dump(exclude={"files"}).items():
        for kind in dict.fromkeys(kind for text in _texts(value) for _, kind in private_parts(text)):
            yield STUDY, f"The study has {kind} in its {key}."
    for name, file in files.items():
        for line, kind in private_parts(file.text, is_diff=name.startswith(("changes/", "patches/"))):
            yield name, f"Line {line} of {name} has {kind}."
        if name.startswith("workloads/") and (kind := data_in(file.text)):
            yield name, f"{name} {kind}."


def _texts(value: object, key: object = "") -> Iterator[str]:
    """Yield every text in a value, each after its key, as a setting's name tells that it is a secret."""
    if isinstance(value, dict):
        yield from (text for name, item in value.items() for text in _texts(item, name))
    elif isinstance(value, list | tuple):
        yield from (text for item in value for text in _texts(item, key))
    elif isinstance(value, str):
        yield f"{key}={value}"
