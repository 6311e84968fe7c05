"""Puts a scenario's questions and writes to a server, and compares what two servers said."""

from typing import NamedTuple

import psycopg

from differential.clusters import VISITOR
from differential.model import Failure, Fault, Question, Write

_INTEGRITY_VIOLATION = "23"  # The class of SQLSTATE.
_SCANS = ("seqscan", "indexscan", "indexonlyscan", "bitmapscan")
_LONGEST_ANSWER_SHOWN = 200
_LOGIN = Question(f"log in as {VISITOR}", fault=Fault.WRONG_SETTING)


class Error(NamedTuple):
    """The message is not compared, because it can hold sizes and row addresses."""

    sqlstate: str | None
    constraint: str | None


class Reply(NamedTuple):
    step: Question | Write
    answer: object  # Sorted rows, a command tag, an `Error`, or for an index a dict of rows by kind of scan.
    message: str = ""

    def __str__(self):
        if isinstance(self.answer, dict):
            return ", ".join(f"{scan} {_describe(rows)}" for scan, rows in self.answer.items())
        return self.message or _describe(self.answer)


def examine(server, pieces):
    """Return the server's replies, by the name of the piece."""
    transcript = {"login": [_log_in(server)]}
    for piece in pieces:
        with server.connect() as connection:
            transcript[piece.name] = [_reply(connection, step) for step in piece.steps]
    return transcript


def require_sound(transcript):
    """Require that the old server did what the scenario intends, so that agreeing with it means something."""
    for replies in transcript.values():
        for reply in replies:
            if complaint := _complaint(reply):
                raise Failure((Fault.UNSOUND_ORACLE, f"{complaint}: {reply.step.sql}\n{reply}"))


def require_equal(old, new):
    """Report only the first difference in each piece, because the later ones follow from it."""
    faults = []
    for name, replies in old.items():
        for wanted, found in zip(replies, new[name], strict=True):
            if wanted.answer != found.answer:
                faults.append((_fault(wanted), f"{wanted.step.sql}\nOLD: {wanted}\nNEW: {found}"))
                break
    if faults:
        raise Failure(*faults)


def summarize(transcript):
    replies = [reply for replies in transcript.values() for reply in replies]
    writes = [reply.answer for reply in replies if isinstance(reply.step, Write)]
    indexes = {reply.step.index for reply in replies if isinstance(reply.answer, dict)}
    refused = sum(isinstance(answer, Error) for answer in writes)
    questions = len(replies) - len(writes)
    return f"{questions} questions, {len(indexes)} indexes, {len(writes)} writes of which {refused} refused"


def _log_in(server):
    try:
        server.connect(VISITOR).close()
    except psycopg.OperationalError as error:
        return Reply(_LOGIN, "rejected", str(error))
    return Reply(_LOGIN, "admitted")


def _reply(connection, step):
    try:
        if isinstance(step, Write):
            return Reply(step, connection.execute(step.sql).statusmessage)
        return Reply(
            step, _ask_through_index(connection, step) if step.index else _rows(connection, step.sql)
        )
    except psycopg.Error as error:
        return Reply(step, Error(error.sqlstate, error.diag.constraint_name), str(error).partition("\n")[0])


def _ask_through_index(connection, question):
    """Return the rows of a sequential scan, and of each kind of scan whose plan does use the index."""
    family = "select relid::text from pg_partition_tree(%(name)s) union select %(name)s::regclass::text"
    names = {name for [name] in connection.execute(family, {"name": question.index})}
    answers = {}
    for scan in ("seqscan", "indexscan", "bitmapscan"):
        allowed = {scan, "indexonlyscan"} if scan == "indexscan" else {scan}
        with connection.transaction():
            connection.execute(";".join(f"set local enable_{one} = {one in allowed}" for one in _SCANS))
            [[plan]] = connection.execute(f"explain (format json) {question.sql}").fetchone()
            leaves = set(_table_scans(plan["Plan"]))
            expected = {("seqscan", None)} if scan == "seqscan" else {(scan, name) for name in names}
            if leaves and leaves <= expected:
                answers[scan] = _rows(connection, question.sql)
    return answers


def _table_scans(node):
    """Yield the kind of each scan in a plan, with the name of its index."""
    kinds = {
        "Seq Scan": "seqscan",
        "Index Scan": "indexscan",
        "Index Only Scan": "indexscan",
        "Bitmap Index Scan": "bitmapscan",
    }
    if node["Node Type"] in kinds:
        yield kinds[node["Node Type"]], node.get("Index Name")
    for child in node.get("Plans", ()):
        yield from _table_scans(child)


def _rows(connection, query):
    return sorted(connection.execute(query).fetchall())


def _complaint(reply):
    step, answer = reply.step, reply.answer
    if isinstance(step, Write):
        is_refused = isinstance(answer, Error)
        if is_refused and not (answer.sqlstate or "").startswith(_INTEGRITY_VIOLATION):
            return "a write failed, and not for a constraint"
        return "a write did not end as intended" if is_refused != step.is_refused else None
    if isinstance(answer, Error):
        return "a question failed"
    if step.index and not {"seqscan", "bitmapscan"} <= answer.keys():
        return f"the plan does not use {step.index}"
    if step.index and any(rows != answer["seqscan"] for rows in answer.values()):
        return f"{step.index} disagrees with its table"
    return "the answer is not the intended one" if step.expected not in (None, answer) else None


def _fault(wanted):
    if isinstance(wanted.step, Question):
        return wanted.step.fault
    return Fault.LOST_ENFORCEMENT if isinstance(wanted.answer, Error) else Fault.REFUSED_WRITE


def _describe(answer):
    text = repr(answer)
    return text if len(text) <= _LONGEST_ANSWER_SHOWN else f"{len(answer)} rows, hash {hash(tuple(answer)):x}"
