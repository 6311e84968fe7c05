"""Turn the inputs that a run kept into the manifest and the files of a bundle, free of its paths."""

import re
from dataclasses import replace
from pathlib import Path

from pagelab import __version__
from pagelab.build import Spec, find_commit, local_history, parse_spec
from pagelab.errors import Refused
from pagelab.lab.analysis.original import as_original
from pagelab.lab.analysis.result_types import Run
from pagelab.lab.bundle.archive import File
from pagelab.lab.bundle.kept_files import Contents, add_history, read_kept
from pagelab.lab.bundle.manifest import (
    BUNDLE_VERSION,
    KEYS_OF_THE_DATA,
    KEYS_WITH_PATHS,
    BundledPatch,
    BundledRange,
    BundledSource,
    BundledVariant,
    BundledWorkload,
    Manifest,
    is_packaged,
)
from pagelab.lab.runs.facts import KeptExtension, KeptFile, KeptSource
from pagelab.lab.runs.store import RunStore
from pagelab.lab.study.model import make_study

_NAMES_SHOWN = 5


class Packer:
    def __init__(self, run: Run, store: RunStore, upstream: str) -> None:
        if store.facts.inputs is None:
            raise Refused(
                f'the run in "{run.directory}" did not keep its sources and workload files',
                detail="An earlier pagelab made it.",
                hint="Measure it again. `pagelab report RUN --format text` ends with the command.",
            )
        self._run, self._study, self._store, self._upstream = run, make_study(run.study), store, upstream
        self._inputs, self._described = store.facts.inputs, store.facts.variants
        self._fresh = Contents()  # These were read from the repository just now.
        self._numbers: dict[tuple[str, ...], int] = {}
        self._notes: list[str] = []
        self.files: dict[str, File] = {}

    def manifest(self) -> Manifest:
        study, inputs = self._study, self._inputs
        if inputs.problem:
            hint = "Measure a workload that makes its own data, such as with generate_series()."
            raise _cannot(inputs.problem, hint)
        for described, build in zip(self._described, inputs.builds, strict=True):
            if build.problem:
                hint = "Measure a release or a git clone, with patch= for what is not in it."
                raise _cannot(f'for variant "{described["label"]}", {build.problem}', hint)
        commits = self._range()
        variants = [
            self._variant(position, has_source=not (commits and position == 0))
            for position in range(len(study.variants) or 1)
        ]
        steps = inputs.builds[-1].patches[len(inputs.builds[0].patches) :] if study.series else []
        series = [self._patch("patches", each) for each in steps]
        workloads = [
            BundledWorkload(file=self._add(f"workloads/{number}", each.file), choices=each.choices)
            for number, each in enumerate(inputs.workloads, 1)
        ]
        setup = self._setup()
        options = study.model_dump(
            mode="json", exclude=KEYS_WITH_PATHS | KEYS_OF_THE_DATA, exclude_unset=True
        )
        usual = make_study({"variants": ["8k", "8k"]}).model_dump(mode="json")
        options = {key: value for key, value in options.items() if value != usual[key] or key == "margin"}
        if study.primary:
            options["primary"] = [self._renamed(each, series) for each in study.primary]
        return Manifest(
            format_version=BUNDLE_VERSION,
            pagelab=__version__,
            variants=tuple(variants),
            series=tuple(series),
            range=commits,
            workloads=tuple(workloads),
            setup=setup,
            needs_data=bool(study.from_cluster or (study.setup and not setup)),
            options=options,
            notes=tuple(dict.fromkeys(self._notes)),
            original=as_original(self._run),
            files={name: file.sha256 for name, file in self.files.items()},
        )

    def _range(self) -> BundledRange | None:
        first, last = self._inputs.builds[0].source, self._inputs.builds[-1].source
        if ends := self._study.bisect:
            old, new = (KeptSource(repository=ends.repository, commit=each) for each in (ends.good, ends.bad))
            return BundledRange(kind="bisect", old=self._source(old), new=self._source(new))
        if self._study.series and first and last and first.commit != last.commit:
            return BundledRange(kind="series", old=self._source(first), new=self._source(last))
        return None

    def _variant(self, position: int, *, has_source: bool) -> BundledVariant:
        described, kept = self._described[position], self._inputs.builds[position]
        spec = parse_spec(described["spec"])
        name = "" if self._study.bisect else _portable_label(described["label"])
        plain = replace(spec, source="", patches=(), extensions=(), name=name, cc=Path(spec.cc).name)
        if plain.cc != spec.cc:
            self._notes.append(f"The compiler is {plain.cc} on the reader's PATH, in place of a full path.")
        if not is_packaged(spec.bindir):
            plain = self._in_place_of_bindir(plain, described["version"])
        elif spec.stock:
            plain = replace(plain, stock=described["version"])
        elif not (spec.source or spec.bindir):
            plain = replace(plain, pg=described["version"])
        return BundledVariant(
            spec=str(plain),
            source=self._source(kept.source) if kept.source and has_source else None,
            patches=tuple(self._patch("patches", each) for each in kept.patches),
            extensions=tuple(map(self._extension, kept.extensions)),
        )

    def _in_place_of_bindir(self, spec: Spec, version: str) -> Spec:
        """If all variants run one installation, another build of its release can stand in for it."""
        bindirs = {parse_spec(each["spec"]).bindir for each in self._described}
        if len(bindirs) > 1 or not re.fullmatch(r"\d+\.\d+", version):
            hint = "Measure it with source= or patch=, so that pagelab builds it."
            raise _cannot(f'a reader cannot build the installation in "{spec.bindir}"', hint)
        self._notes.append(f"A build of release {version} stands in for the author's own installation.")
        settings = next(iter(self._store.facts.tunings.values())).effective[0]
        sizes = int(settings["block_size"]), int(settings["wal_block_size"])
        return replace(spec, bindir="", pg=version, block_size=sizes[0], wal_block_size=sizes[1])

    def _source(self, kept: KeptSource) -> BundledSource:
        if kept.tarball:
            return BundledSource(tarball=kept.tarball, tarball_sha256=kept.tarball_sha256)
        if kept.repository and (self._upstream or self._study.bisect):
            repository, kept = Path(kept.repository), kept.model_copy()
            upstream = self._upstream and find_commit(repository, self._upstream)
            may_squash = not (self._study.bisect or self._study.series)
            commit = find_commit(repository, kept.commit)
            add_history(kept, local_history(repository, commit, upstream, may_squash=may_squash), self._fresh)
        if kept.problem:
            raise _cannot(
                f"for commit {kept.commit}, {kept.problem}", "Name a nearer commit with --upstream."
            )
        self._note_left_out("the source", kept.left_out)
        changes = [*kept.commits, *filter(None, [kept.uncommitted])]
        return BundledSource(
            commit=kept.upstream, changes=tuple(self._patch("changes", each) for each in changes)
        )

    def _patch(self, folder: str, kept: KeptFile) -> BundledPatch:
        name = re.sub(r"(?i)^\d{4}-|(\.(patch|diff|gz|bz2|xz|zst|lz4))+$", "", kept.name)
        name = f"{self._number(folder, kept.name, kept.digest):04}-{_plain(name)}.patch"
        return BundledPatch(file=self._add(folder, kept, name), subject=kept.subject)

    def _extension(self, kept: KeptExtension) -> str:
        directory = f"extensions/{self._number('extensions', kept.model_dump_json())}/{_plain(kept.name)}"
        for file in kept.files:
            self._add(directory, file)
        self._note_left_out(f"extension {kept.name}", kept.left_out)
        return directory

    def _setup(self) -> str:
        if self._study.from_cluster:
            self._notes.append("The cluster that the workloads ran on is left out, with its settings.")
        if self._inputs.why_no_setup:
            self._notes.append(f"The setup file is left out, because it {self._inputs.why_no_setup}.")
        return self._add("setup", self._inputs.setup) if self._inputs.setup else ""

    def _add(self, folder: str, kept: KeptFile, name: str = "") -> str:
        content = self._fresh.get(kept.digest)
        name = f"{folder}/{(name or kept.name).lstrip('.')}"
        content = read_kept(self._store.directory, kept) if content is None else content
        self.files[name] = File(content, kept.is_executable)
        return name

    def _number(self, folder: str, *identity: str) -> int:
        """Number the entries of a folder from 1, so that what several variants share is stored once."""
        count = sum(key[0] == folder for key in self._numbers)
        return self._numbers.setdefault((folder, *identity), count + 1)

    def _renamed(self, selector: str, series: list[BundledPatch]) -> str:
        """Put the names that the variants have in the bundle into a value of --primary."""
        count = len(self._study.variants)
        for position, (described, kept) in enumerate(zip(self._described, self._inputs.builds, strict=True)):
            label = described["label"]
            if f" {label} " not in f" {selector} ":
                continue
            if position < count:
                name = _portable_label(label)
            elif series:
                name = Path(series[position - count].file).name
            elif kept.source and not (kept.source.local_commits or self._upstream):
                name = label
            else:
                reason = f"--primary names commit {label}, which will have another hash for its readers"
                raise _cannot(reason, "Measure the series as patch files, from `git format-patch`.")
            selector = f" {selector} ".replace(f" {label} ", f" {name} ").strip()
        return selector

    def _note_left_out(self, subject: str, names: list[str]) -> None:
        if names:
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            listed = ", ".join(names[:_NAMES_SHOWN]) + more
            self._notes.append(
                f"These files of {subject} do not look like source, and are left out: {listed}."
            )


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.+]+", "-", name)[:60].strip("-.") or "unnamed"


def _portable_label(label: str) -> str:
    """Drop the directories of a label's paths, and its commas, which would end the name in a SPEC."""
    return re.sub(r"(?<==)[~/][^,@]*/(?=[^,@/])", "", label).replace(",", ";")


def _cannot(reason: str, hint: str) -> Refused:
    return Refused("this run cannot go into a bundle", detail=f"{reason[0].upper()}{reason[1:]}.", hint=hint)
