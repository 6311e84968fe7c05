"""PostgreSQL's own test suites, from the source of an install and with its patches.

An install has the test drivers but not the tests. So these are taken from the source on first use, and
regress.so is compiled against the install's own headers.
"""

import shlex
import shutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from pagelab.base.accounts import current_account
from pagelab.base.files import digest_of, make_public_directory
from pagelab.base.home import cache_directory
from pagelab.base.processes import run_program
from pagelab.base.scratch import locked, scratch_directory
from pagelab.build import (
    Extension,
    Install,
    Recipe,
    Spec,
    compile_extension,
    directory_source,
    ensure_install,
    find_pgxs,
    make_recipe,
    matching_builds,
    parse_spec,
    suits_make,
    work_directory,
)
from pagelab.errors import Refused
from pagelab.pgdata.config_files import read_settings
from pagelab.progress import Step, report_progress
from pagelab.registry.builds import Build, list_builds

REGRESS, ISOLATION, CONTRIB = "src/test/regress", "src/test/isolation", "contrib"

# The tests enable subscriptions that name no host, whose workers would connect to the machine's own server.
_SETTINGS = {"fsync": "off", "max_prepared_transactions": "10", "max_logical_replication_workers": "0"}
_DRIVERS = {REGRESS: "pg_regress", ISOLATION: "pg_isolation_regress"}
_TRIGGER_LIBRARIES = ("autoinc.so", "refint.so")  # Before 18, the tests want them beside regress.so.
_LIBRARY_MAKEFILE = "MODULES = regress\nPGXS := $(shell $(PG_CONFIG) --pgxs)\ninclude $(PGXS)\n"
_MODULE_VARIABLES = "MODULE_big MODULES EXTENSION REGRESS REGRESS_OPTS ISOLATION ISOLATION_OPTS".split()  # noqa: SIM905


@dataclass(frozen=True)
class Suite:
    name: str
    directory: Path  # Holds sql/ or specs/, expected/, data/ and the schedule. It is only read.
    driver: Path
    library: Path  # This is the path of regress.so.
    tests: tuple[str, ...]
    options: tuple[str, ...]  # These give the driver the schedule, or the tests by name.
    settings: dict[str, str]  # The settings that its server must be started with.

    @property
    def is_isolation(self) -> bool:
        return self.driver.name == _DRIVERS[ISOLATION]

    def narrowed(self, names: Collection[str]) -> "Suite":
        """Keep only the named tests, and the first regression test, which creates the shared tables."""
        setup = () if self.is_isolation else self.tests[:1]
        tests = tuple(test for test in self.tests if test in names or test in setup)
        return replace(self, tests=tests, options=tests)


@dataclass(frozen=True)
class Suites:
    spec: Spec
    install: Install
    tree: Path

    def regression(self) -> Suite:
        return self._scheduled("regress", REGRESS, "parallel_schedule")

    def isolation(self) -> Suite:
        return self._scheduled("isolation", ISOLATION, "isolation_schedule")

    def contrib(self) -> list[Suite]:
        """Return the suites of the contrib modules that are installed."""
        modules = [makefile.parent for makefile in sorted((self.tree / CONTRIB).glob("*/Makefile"))]
        with work_directory() as work:
            bindir = _bindir_for_make(self.install, work)
            variables = {module: _variables(module, bindir) for module in modules}
        suites = []
        kinds = ((REGRESS, "REGRESS", ""), (ISOLATION, "ISOLATION", "-isolation"))
        for (module, values), (driver, variable, suffix) in product(variables.items(), kinds):
            if (tests := values[variable]) and self._is_installed(values):
                options = [*values[f"{variable}_OPTS"], "--dbname=contrib_regression"]
                suite = self._suite(f"contrib/{module.name}{suffix}", module, driver, tests, options)
                suites.append(replace(suite, options=(*suite.options, *tests)))
        return suites

    def _scheduled(self, name: str, part: str, schedule_name: str) -> Suite:
        schedule = self.tree / part / schedule_name
        lines = schedule.read_text().splitlines()
        tests = [test for line in lines if line.startswith("test:") for test in line.split()[1:]]
        return self._suite(name, schedule.parent, part, tests, [f"--schedule={schedule}"])

    def _suite(self, name: str, directory: Path, part: str, tests: list[str], options: list[str]) -> Suite:
        options, settings = _split_options(options)
        driver = find_pgxs(self.install.bindir).parents[2] / part / _DRIVERS[part]
        if not driver.exists():
            raise Refused(
                f'the install in "{self.install.bindir}" has no {driver.name}',
                hint="Install its server development package.",
            )
        library = self.tree / REGRESS / "regress.so"
        return Suite(name, directory, driver, library, tuple(tests), tuple(options), _SETTINGS | settings)

    def _is_installed(self, values: dict[str, list[str]]) -> bool:
        libraries, shared = (Path(self.install.configured(part)) for part in ("--pkglibdir", "--sharedir"))
        files = [libraries / f"{name}.so" for name in (*values["MODULE_big"], *values["MODULES"])]
        files += [shared / "extension" / f"{name}.control" for name in values["EXTENSION"]]
        return all(file.exists() for file in files)


def ensure_suites(spec: str | Spec) -> Suites:
    """Return the test suites for a build's name or for a SPEC, which is built if necessary."""
    if named := next((build for build in list_builds() if build.name == spec), None):
        spec, install = _spec_of(named), replace(ensure_install(Spec(bindir=named.bindir)), build=named)
    else:
        spec = parse_spec(spec) if isinstance(spec, str) else spec
        install = ensure_install(spec)
    find_pgxs(install.bindir)
    source = Spec(pg=install.version) if spec.bindir or spec.stock else spec.without_extensions()
    recipe = make_recipe(source)
    tree = Path(cache_directory(), "suites", digest_of([install.identity, recipe.key]))
    with locked(tree.with_suffix(".lock")):
        if not tree.exists():
            with scratch_directory(tree.parent) as scratch:
                _extract_tests(recipe, install, scratch / "tree")
                (scratch / "tree").rename(tree)
    return Suites(spec, install, tree)


def _spec_of(build: Build) -> Spec:
    spec = parse_spec(build.spec)
    if not (spec.source or spec.stock):
        spec = replace(spec, pg=build.version)
    if build not in matching_builds(spec):
        raise Refused(
            f"the source or the patches of build {build.name} have changed since it was made",
            detail="The tests that match this build are therefore not available.",
            hint=f"Give its SPEC, to build and test what is there now: {shlex.quote(build.spec)}",
        )
    return spec


def _extract_tests(recipe: Recipe, install: Install, tree: Path) -> None:
    with work_directory() as work:
        recipe.prepare_tree(work / "postgresql")
        report_progress(Step("Building regress.so"))
        for part in (REGRESS, ISOLATION, CONTRIB):
            make_public_directory((tree / part).parent)
            shutil.move(work / "postgresql" / part, tree / part)
        source = make_public_directory(work / "regress")
        shutil.copy(tree / REGRESS / "regress.c", source)
        (source / "Makefile").write_text(_LIBRARY_MAKEFILE)
        make_public_directory(work / "library")
        library = Extension("regress", directory_source(source), ("with_llvm=no",))
        staged = compile_extension(library, _bindir_for_make(install, work), work / "library")
        shutil.copy(next(staged.rglob("regress.so")), tree / REGRESS)
    for name in _TRIGGER_LIBRARIES:
        if (installed := Path(install.configured("--pkglibdir"), name)).exists():
            shutil.copy(installed, tree / REGRESS)
    for path in tree.rglob("*"):  # The server's user reads them, whatever the umask or the source's modes.
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() or path.suffix == ".so" else 0o644)


def _variables(module: Path, bindir: Path) -> dict[str, list[str]]:
    """Ask make for a module's variables, since they depend on how the install was configured."""
    recipe = "".join(f"$(info {name}=$({name}))" for name in _MODULE_VARIABLES)
    command = ["make", "-s", "USE_PGXS=1", f"PG_CONFIG={bindir / 'pg_config'}"]
    command += [f"--eval=pagelab-show: ; @:{recipe}", "pagelab-show"]
    lines = run_program(command, current_account(), cwd=module).splitlines()
    values = {name: value for name, _, value in (line.partition("=") for line in lines)}
    # Under PGXS the top of the source is the installed one, which has no contrib.
    for name in ("REGRESS_OPTS", "ISOLATION_OPTS"):
        words = shlex.split(values[name].replace("=", " "))
        words = [str(module / Path(word).name) if word.endswith(".conf") else word for word in words]
        values[name] = shlex.join(words)
    return {name: shlex.split(values[name]) for name in _MODULE_VARIABLES}


def _bindir_for_make(install: Install, work: Path) -> Path:
    """Return a bindir that make can use, copying the build if its path would break a makefile."""
    if install.build is None or suits_make(install.bindir):
        return install.bindir
    return Path(shutil.copytree(install.bindir.parent, work / "pgsql", symlinks=True), "bin")


def _split_options(words: list[str]) -> tuple[list[str], dict[str, str]]:
    """Turn --temp-config into settings, because the driver applies it only to a server that it starts."""
    options: list[str] = []
    settings: dict[str, str] = {}
    for word in words:
        if word.startswith("--"):
            options.append(word)
        elif options[-1] == "--temp-config":
            options.pop()
            settings |= read_settings(word)
        else:
            options[-1] += f"={word}"
    return [option for option in options if not option.startswith("--dlpath")], settings
