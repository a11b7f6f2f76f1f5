import pytest

from fedrobust import InputError
from fedrobust.runtimes.node.activity import RECORD_FILE, read_record

READY = b'\n{"format": 1, "event": "ready", "organisation": "acme"}'


def test_half_a_line_from_a_crash_is_skipped(tmp_path):
    (tmp_path / RECORD_FILE).write_bytes(READY[:20] + b"\xff" + READY)
    assert read_record(tmp_path).ready == {"organisation": "acme"}


def test_a_record_of_a_later_format_is_refused_and_not_read_as_empty(tmp_path):
    (tmp_path / RECORD_FILE).write_bytes(READY.replace(b"1", b"2"))
    with pytest.raises(InputError, match="has format 2"):
        read_record(tmp_path)
