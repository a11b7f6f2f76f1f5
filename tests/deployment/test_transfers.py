import pytest

from fedrobust.errors import RefusedError
from fedrobust.runtimes.transfers import Inbox, Reference

CONTENT = bytes(range(200))
WHOLE = Reference.to(CONTENT)


def test_a_transfer_goes_on_from_its_file(tmp_path):
    Inbox(tmp_path).append(WHOLE, CONTENT[:70])
    with pytest.raises(RefusedError, match="not all arrived"):
        Inbox(tmp_path).read(WHOLE)
    (again := Inbox(tmp_path)).append(WHOLE, CONTENT[again.bytes_received(WHOLE) :])
    assert again.read(WHOLE) == CONTENT


def test_wrong_data_is_refused_and_forgotten(tmp_path):
    (inbox := Inbox(tmp_path)).append(WHOLE, bytes(200))
    with pytest.raises(RefusedError, match="oversize"):
        inbox.append(WHOLE, b"x")
    with pytest.raises(RefusedError, match="hash"):
        inbox.read(WHOLE)
    assert inbox.bytes_received(WHOLE) == 0


def test_a_sender_cannot_fill_the_disk_with_beginnings(tmp_path):
    for number in range(9):
        Inbox(tmp_path, 2).append(Reference.to(CONTENT + bytes(number)), b"x")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("text", ["sha256-../../x-1", f"sha256-{'0' * 64}-0", f"{WHOLE}\n", ""])
def test_nothing_else_is_a_reference(text):
    assert (Reference.parse(text.encode()), Reference.parse(str(WHOLE).encode())) == (None, WHOLE)
