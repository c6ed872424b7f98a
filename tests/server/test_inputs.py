"""Addresses and tokens as people type and save them."""

import pytest

from kvserver.errors import AuthError, Mismatch
from kvserver.transport.address import Address
from kvserver.transport.auth import read_token


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("node-1.cluster:7", "node-1.cluster", 7),
        ("tcp://host:7", "host", 7),
        ("TCP://host:7/", "host", 7),
        (" \t10.0.0.1:7\r\n", "10.0.0.1", 7),
        ("[::1]:7", "::1", 7),
        ("tcp://[fe80::1%eth0]:7", "fe80::1%eth0", 7),
        ("host", "host", 9091),
        (":7", "127.0.0.1", 7),
        ("*:7", "0.0.0.0", 7),
    ],
)
def test_forms_of_an_address(text, host, port):
    assert Address.parse(text) == (host, port)
    assert Address.parse(str(Address(host, port))) == (host, port)


@pytest.mark.parametrize(
    "text",
    ["", " ", "/", "tcp://", "9091", "host:", "host:65536", "host:-1", "::1:7", "a b:7", "http://host:7", 7],
)
def test_what_is_not_an_address(text):
    with pytest.raises(Mismatch, match="is not an address: write HOST:PORT"):
        Address.parse(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n", " \n\n"])
def test_forms_of_a_token_file(tmp_path, monkeypatch, encoding, ending):
    monkeypatch.setenv("KV_TOKEN", "another")
    (tmp_path / "token").write_bytes(f"sésame ouvre{ending}".encode(encoding))
    assert read_token(str(tmp_path / "token")) == "sésame ouvre"


def test_a_variable_that_was_filled_from_such_a_file(monkeypatch):
    monkeypatch.setenv("KV_TOKEN", "\ufeff sesame\r")
    assert read_token() == "sesame"


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (None, "cannot read.*No such file"),
        (b"\n", "one line"),
        (b"sesame\nsesame", "one line"),
        (b"sesame" * 1000, "one line"),
        (b"sesame\xe9", "not UTF-8"),
        ("sesame".encode("utf-16"), "not UTF-8"),
    ],
    ids=["missing", "empty", "two lines", "long", "latin-1", "utf-16"],
)
def test_a_bad_token_file_is_named_and_not_quoted(tmp_path, content, pattern):
    path = tmp_path / "token"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(AuthError, match=pattern) as caught:
        read_token(str(path))
    assert str(path) in str(caught.value)
    assert "sesame" not in str(caught.value)
