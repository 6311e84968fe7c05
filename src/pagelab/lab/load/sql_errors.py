"""Describe an SQL error in a workload with the file and the line where it occurred."""

import re
from collections.abc import Iterable
from contextlib import closing

import psycopg
from psycopg.errors import Diagnostic

from pagelab.errors import ServerFailed
from pagelab.lab.load.copy_data import CopyFiles
from pagelab.server import Connection
from pagelab.text.sql_copy import InlineData
from pagelab.text.sql_scripts import Statement

_ROW_OF_COPY = re.compile(r"(?m)^COPY .*?, line (\d+)")


def located_error(statement: str, error: Diagnostic) -> str:
    cause = "ERROR: " + (error.message_primary or "the connection was lost").partition("\n")[0]
    if not isinstance(statement, Statement):
        return cause
    if statement.data and (row := _ROW_OF_COPY.search(error.context or "")):
        hint = f" ({error.message_hint.rstrip('.')})" if error.message_hint else ""
        if isinstance(statement.data, InlineData):
            return f"{statement.origin.place(statement.data.first_line + int(row[1]) - 1)}: {cause}{hint}"
        return f"{statement.place()}: in line {row[1]} of {statement.data.path}: {cause}{hint}"
    return f"{statement.place(int(error.statement_position or 1) - 1)}: {cause}"


def run_setup_statements(connection: Connection, statements: Iterable[Statement]) -> None:
    with closing(CopyFiles()) as files:
        for statement in statements:
            try:
                _run_setup_statement(connection, statement, files)
            except psycopg.Error as error:
                if not error.sqlstate:
                    raise  # The connection was lost, and only the server's log can say why.
                detail = "\n".join(filter(None, [error.diag.message_detail, error.diag.message_hint]))
                raise ServerFailed(
                    f"the setup failed: {located_error(statement, error.diag)}", detail=detail
                ) from None


def _run_setup_statement(connection: Connection, statement: Statement, files: CopyFiles) -> None:
    if not (statement.data or statement.output):
        connection.execute(statement.encode())
        return
    with connection.cursor() as cursor, cursor.copy(statement.encode()) as copy:
        if statement.output:
            files.open_output(statement.output).writelines(copy)
        else:
            for chunk in files.chunks(statement):
                copy.write(chunk)
