import pytest

from pagelab.lab.bundle.privacy import data_in, private_parts, without_secrets


@pytest.mark.parametrize(
    "text",
    [
        "CREATE ROLE app LOGIN PASSWORD 'hunter2'",
        "alter role app password $x$hunter2$x$",
        "OPTIONS (user 'app', password 'it''s hunter2')",
        "SELECT dblink_connect('host=hunter2')",
        "CONNECTION 'host=db dbname=shop password=''a hunter2'''",
        r"\connect postgresql://app:hunter2@db/shop",
        "source=https://me:hunter2@example.org/pg.git@main",
        "8k,set.app.api_key=hunter2,name=x",
        "SET app.jwt_secret TO 'hunter2'",
        "SELECT set_config('app.secret', 'hunter2', false)",
        "PGPASSWORD=hunter2 psql",
    ],
)
def test_a_secret_is_found_and_hidden(text):
    assert list(private_parts(text))
    assert "hunter2" not in without_secrets(text)
    assert without_secrets(without_secrets(text)) == without_secrets(text)


@pytest.mark.parametrize(
    "text",
    [
        "CREATE TABLE users (password text, host inet, port int)",
        "SELECT * FROM users WHERE password IS NULL AND port = 5",
        "set.password_encryption=md5",
        "+\tif (password == NULL) conn->password = pstrdup(secret);",
        "+++ b/src/home/x.c",
        "-I/usr/include",
    ],
)
def test_ordinary_code_is_left_alone(text):
    assert (list(private_parts(text)), without_secrets(text)) == ([], text)


def test_home_directories_and_the_lines_of_a_diff(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/me")
    for text in ("cflags=-I/srv/me/include", "COPY t TO '/home/someone/t'", "x=/srv/me"):
        assert list(private_parts(text)) == [(1, "a path in a home directory")]
    assert list(private_parts("/srv/media")) == []
    diff = " PASSWORD 'old'\n-PASSWORD 'old'\n+PASSWORD 'new'\nGIT binary patch\n+-- PostgreSQL database dump"
    assert [line for line, _ in private_parts(diff, is_diff=True)] == [3, 4, 5]


def test_rows_are_data_and_statements_are_not():
    def insert(rows):
        return "INSERT INTO t VALUES " + ", ".join(f"({row}, 'x')" for row in range(rows))

    assert (data_in(insert(100)), data_in(insert(101))) == ("", "holds over 100 rows")
    assert data_in("INSERT INTO t VALUES (1);\n" * 101) == "holds over 100 rows"
    assert data_in("\\copy t from stdin\n1\n\\.\n") == "holds the data of a COPY"
    assert data_in("INSERT INTO t SELECT generate_series(1, 1000000)") == ""
