"""Describe an SQL error in a workload with the file and the line where it occurred."""

from collections.abc import Iterable

import psycopg
from psycopg.errors import Diagnostic

from pagelab.errors import ServerFailed
from pagelab.server import Connection
from pagelab.text.sql_scripts import Statement


def located_error(statement: str, error: Diagnostic) -> str:
    cause = "ERROR: " + (error.message_primary or "the connection was lost").partition("\n")[0]
    if not isinstance(statement, Statement):
        return cause
    return f"{statement.place(int(error.statement_position or 1) - 1)}: {cause}"


def run_setup_statements(connection: Connection, statements: Iterable[Statement]) -> None:
    for statement in statements:
        try:
            connection.execute(statement.encode())
        except psycopg.Error as error:
            if not error.sqlstate:
                raise  # The connection was lost, and only the server's log can say why.
            detail = "\n".join(filter(None, [error.diag.message_detail, error.diag.message_hint]))
            raise ServerFailed(
                f"the setup failed: {located_error(statement, error.diag)}", detail=detail
            ) from None
