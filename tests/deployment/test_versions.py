from fedrobust.runtimes.versions import version_mismatch


def test_the_message_names_both_versions_and_tells_the_older_side_to_upgrade():
    assert version_mismatch("the coordinator", 1) == (
        "Protocol versions differ: the coordinator speaks version 1, and this program speaks "
        "version 2. Whoever runs the coordinator must upgrade fedrobust."
    )
    assert version_mismatch("the coordinator", 3, local_party="this node") == (
        "Protocol versions differ: the coordinator speaks version 3, and this node speaks "
        "version 2. Whoever runs this node must upgrade fedrobust."
    )
