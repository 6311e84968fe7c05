"""Turns a seed into a scenario, and has a real server live through it."""

import random
import re
from dataclasses import dataclass, replace

from differential import damage, hash_splits, risky, specials
from differential.clusters import SUPERUSER, copy_template, running
from differential.settings import SHADOWING_PATH, Settings, random_settings
from differential.tables import random_table
from pagelab.server.private_server import Server

# A seed has at most one reason to be refused. These weights leave most seeds to be converted and compared.
_TWISTS = {None: 46, "oddity": 15, "loss": 15, "wide index": 19, "search_path": 5}


@dataclass(frozen=True)
class Scenario:
    seed: int
    settings: Settings
    pieces: list
    twist: str | None
    crashes: bool
    verifies: bool
    ends_with_private_server: bool  # pagelab's own `Server` is the last to run the old cluster.
    has_standby: bool  # The new cluster goes on to a VACUUM, a crash and a standby.

    @property
    def traits(self):
        return set().union(
            *(piece.traits for piece in self.pieces),
            [self.twist] * bool(self.twist),
            ["standby"] * self.has_standby,
        )


def make_scenario(seed, block_size):
    """The old cluster's block size sets only the widths of values."""

    def stream(purpose):
        # With a stream for each part, a change to one generator leaves the seed's other parts as they were.
        return random.Random(f"{seed}/{purpose}")

    rng = stream("outline")
    [twist] = rng.choices(list(_TWISTS), list(_TWISTS.values()))
    crashes, verifies, is_private = rng.random() < 0.15, rng.random() < 0.25, rng.random() < 0.2
    required = {"search_path": SHADOWING_PATH} if twist == "search_path" else {}
    settings = random_settings(stream("settings"), required)
    pieces = [settings.piece()]
    for name in ("t1", "t2", "t3")[: rng.randint(2, 3)]:
        pieces.append(random_table(stream(name), name, settings, block_size, may_be_unlogged=not crashes))
    pieces += [make(stream(make.__name__), block_size) for make in specials.SPECIALS if rng.random() < 0.2]
    pieces.append(specials.large_objects(stream("large objects"), block_size))
    if crashes:
        pieces.append(specials.table_emptied_by_crash())
    if twist in ("loss", "oddity"):
        pieces.append(damage.victims(stream("victims"), block_size))
    elif twist == "wide index":
        pieces.append(rng.choice(risky.WIDE_INDEXES)(stream("wide index"), block_size))
    elif twist == "search_path":
        pieces.append(risky.search_path_index(stream("search_path")))
    if crashes and twist is None:
        pieces.append(hash_splits.interrupted_split(stream("hash split")))
    has_standby = stream("standby").random() < 0.4
    has_command_line = settings.has_strict_rules or "command line" in pieces[0].traits
    return Scenario(
        seed, settings, pieces, twist, crashes, verifies, is_private and not has_command_line, has_standby
    )


def for_replay(scenario, block_size):
    """Return the scenario with no toast_tuple_target that a server of this size would reject."""

    def capped(entry):
        if callable(entry):
            return entry
        return re.sub(r"(?<=toast_tuple_target = )\d+", lambda n: str(min(int(n[0]), block_size - 32)), entry)

    pieces = [replace(piece, history=[capped(entry) for entry in piece.history]) for piece in scenario.pieces]
    return replace(scenario, pieces=pieces)


def live_through(scenario, size, directory):
    """Make the scenario's cluster. Return the loss or the oddity that is still to be inflicted, or None."""
    copy_template(size.template, directory)
    scenario.settings.apply(size.bindir, directory)
    options = scenario.settings.command_line(directory)
    choose = {"loss": damage.choose_loss, "oddity": damage.choose_oddity}.get(scenario.twist)
    harm = None
    with running(size.bindir, directory, options) as server:
        for piece in scenario.pieces:
            run_history(server, piece)
        if choose:
            with server.connect(SUPERUSER) as connection:
                harm = choose(random.Random(f"{scenario.seed}/harm"), connection)
        if scenario.crashes:
            server.crash()
    for piece in scenario.pieces:
        if piece.after_crash:
            piece.after_crash(size.bindir, directory)
    if scenario.ends_with_private_server:
        with Server(size.bindir, directory):
            pass
    elif scenario.crashes:
        with running(size.bindir, directory, options):
            pass
    return harm


def run_history(server, piece):
    with server.connect() as connection:
        for entry in piece.history:
            if callable(entry):
                entry(server)
            else:
                connection.execute(entry)
