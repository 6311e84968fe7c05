"""Count the instructions of one operation, without those of starting, connecting or preparing."""

import time
from collections import Counter

from pagelab.lab.load.client import Client, OperationFailed, seed_statement
from pagelab.lab.load.pgbench import PgbenchClient
from pagelab.lab.load.statements import StatementClient
from pagelab.lab.meters.instructions.counter import Counted, Counts, InstructionCounter
from pagelab.lab.meters.profiling.samples import children_of

SEED_BITS = 30

_WARM_UP_TRANSACTIONS, _COUNTED_TRANSACTIONS = 20, 200
_POLL_SECONDS = 0.01


def count_operation(client: Client, counter: InstructionCounter, seed: int) -> Counted:
    if isinstance(client, StatementClient):
        return _count_statements(client, counter, seed)
    if isinstance(client, PgbenchClient):
        return _count_transactions(client, counter, seed)
    client.run(seed)
    counted = Counted(counter.read())
    client.clean_up()
    return counted


def _count_statements(client: StatementClient, counter: InstructionCounter, seed: int) -> Counted:
    session = client.session
    session.run([seed_statement(seed / 2**SEED_BITS)])
    client.prepare()
    for _ in range(3):  # By the third, a reading has filled its caches, and finds only its own cost.
        cost_of_reading = counter.read(session)
    client.run(seed)
    return Counted(_difference(counter.read(session), cost_of_reading))


def _count_transactions(client: PgbenchClient, counter: InstructionCounter, seed: int) -> Counted:
    """Count a long and a short session of one client. Both connect and warm up, so that cancels out."""

    def count_session(transactions: int, seed: int) -> Counts:
        client.prepare()
        _wait_for_exits(client, known)
        counter.read()
        client.run_alone(transactions, seed)
        _wait_for_exits(client, known)
        return counter.read()

    known = set(children_of([client.server.pid]))
    count_session(1, seed)  # The first session of a server reads the catalogs for all later ones.
    short = count_session(_WARM_UP_TRANSACTIONS, seed + 1)
    long = count_session(_WARM_UP_TRANSACTIONS + _COUNTED_TRANSACTIONS, seed + 2)
    return Counted(_difference(long, short), _COUNTED_TRANSACTIONS)


def _wait_for_exits(client: Client, known: set[int]) -> None:
    """Wait for the backends that have started since `known`, because they write their counts as they end."""
    deadline = time.monotonic() + client.placement.timeout_seconds
    while children_of([client.server.pid]).keys() - known:
        if time.monotonic() > deadline:
            raise OperationFailed("a process that the script started ran past the time limit (--timeout)")
        time.sleep(_POLL_SECONDS)


def _difference(whole: Counts, part: Counts) -> Counts:
    difference = Counter(whole)
    difference.subtract(part)  # Unlike the minus sign, this keeps negative counts, so the total stays right.
    return difference
