from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spikeline.core.errors import InvalidInput
from spikeline.core.masking import known
from spikeline.postgres import Address
from spikeline.secrets import Scope

any_password = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1)
pasted_password = st.lists(st.sampled_from([*"/#@[]?%:&= '", "Zq", "Xw", "77"]), min_size=1).map("".join)


@pytest.fixture(autouse=True)
def _forget_passwords(monkeypatch):
    monkeypatch.setattr(known, "_spellings", {})


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("postgres://db", Address("db")),
        (' "postgresql://app@DB:6432"\n', Address("db", 6432, "app", "app")),
        ("postgresql://[::1]:5433/my%20shop", Address("::1", 5433, database="my shop")),
        ("postgresql://me@corp:pw@db/x", Address("db", user="me@corp", database="x", password="pw")),
        ("postgresql://db:5432/x?password=a@b+c#d", Address("db", database="x", password="a@b+c#d")),
        ("host=db port = 1 password='a \\'b' dbname=x", Address("db", 1, database="x", password="a 'b")),
        (
            "postgres://db?sslmode=require&channel_binding=require",
            Address("db", sslmode="require", channel_binding=True),
        ),
        ("postgres://db?sslrootcert=system&pgbouncer=true", Address("db", sslmode="verify-full")),
        (
            "postgres://db?connect_timeout=9&application_name=a",
            Address("db", application_name="a", connect_timeout=9),
        ),
    ],
)
def test_addresses_as_people_paste_them(text, address):
    assert Address.parse(text) == address


@pytest.mark.parametrize(
    "password",
    ["a/b", "a#b", "a@b", "[ab", "a?b", "100%", "%zz%41", "a:b", "12/3", "p@s/s#w[o?rd", "a b", "@"],
)
def test_an_unescaped_password_is_read_whole(password):
    assert Address.parse(f"postgresql://app:{password}@db:5432/shop") == Address(
        "db", 5432, "app", "shop", password
    )


@pytest.mark.parametrize(
    "text",
    [
        "mysql://app:Zq@db/shop",
        "postgresql://app:Zq@/shop",
        "postgresql://app:Zq",
        "postgresql://app:Zq@db:0",
        "postgresql://app:Zq@db:65536",
        "postgresql://app:Zq@db:port",
        "postgresql://app:Zq@one,two/shop",
        "postgresql://app:Zq@%2Fvar%2Frun/shop",
        "postgresql://app:Zq@Zq/Zq@db",
        "postgresql://db?password=Zq&Zq",
        "postgresql://db?password=Zq&Zq=Zq",
        "postgresql://db?sslmode=Zq",
        *(f"postgresql://db?{name}=Zq" for name in ("passfile", "sslkey", "sslrootcert", "service", "host")),
        "host=db password=Zq Zq",
        "host=db password='Zq",
        "host=/var/run password=Zq",
        "host=db hostaddr=Zq",
        "password=Zq",
        "",
    ],
)
def test_a_bad_address_is_refused_without_being_quoted(text):
    with pytest.raises(InvalidInput) as refusal:
        Address.parse(text)
    assert "zq" not in str(refusal.value).lower()


def test_the_store_may_be_on_a_socket():
    assert Address.parse("postgresql:///store?host=/var/run", allow_socket=True).host == "/var/run"


@settings(max_examples=200)
@given(any_password)
def test_an_escaped_password_survives_each_form(password):
    escaped = password.replace("\\", "\\\\").replace("'", "\\'")
    for text in (
        f"postgres://app:{quote(password, safe='')}@db/shop",
        f"postgres://app@db/shop?password={quote(password, safe='')}",
        f"host=db user=app dbname=shop password='{escaped}'",
    ):
        assert Address.parse(text) == Address("db", 5432, "app", "shop", password)


@settings(max_examples=200)
@given(pasted_password)
def test_an_unescaped_password_never_shows_and_never_moves_the_host(password):
    text = f"postgres://app:{password}@db:5432/shop"
    try:
        address = Address.parse(text)
    except InvalidInput as error:
        shown = str(error)
    else:
        assert (address.host, address.user, address.database) == (Scope.of(text).host, "app", "shop")
        assert address.host == "db"
        shown = f"{address} {address!r}"
    assert not any(piece in shown.lower() for piece in ("zq", "xw", "77"))
