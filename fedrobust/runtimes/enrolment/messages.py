"""What an organisation and the enrolment desk say to each other, as JSON over HTTPS.

The header ``Authorization`` shows who is asking. Before an organisation has applied, it is
``Invitation LINE``. Afterwards it is ``Organisation NAME TIME SIGNATURE``.
"""

import time
from typing import Any, Literal

from pydantic import Field

from fedrobust.identity.keyring import OrganisationKey
from fedrobust.identity.roster import Card, Document, Name, Roster
from fedrobust.lora.folder import CONFIG, WEIGHTS
from fedrobust.runtimes.enrolment.invitations import Invitation
from fedrobust.runtimes.plans import RowSummary
from fedrobust.runtimes.sockets import Address

# The desk's routes.
ROOT = "/v1/enrolment"
"""GET the ``Standing``."""
AUTHORITY = f"{ROOT}/authority"
"""GET the host's ``ca.crt``. This is the only route that anyone may use."""
APPLICATION = f"{ROOT}/application"
"""POST an ``Application``, which uses the invitation up."""
SIGNATURE = f"{ROOT}/signature"
"""POST a ``Signature``."""
ADAPTER_FILES = {f"{ROOT}/adapter/{name}": name for name in (CONFIG, WEIGHTS)}
"""In gossip, a member may GET these files of ``model.adapter``. They are given by route."""

SECOND_SERVER = f"{ROOT}/second-server"
"""The second server may GET an errand here, and POST its reply. See ``../second_server.py``."""

# The two schemes of the header ``Authorization``.
BY_INVITATION = "Invitation"
BY_KEY = "Organisation"

SIGNING_PURPOSE = "enrolment"
"""Signed along with the name and the time, so that the signature is of no use elsewhere."""


class Terms(Document):
    """The federation's job, as a member is asked to agree to it."""

    model: str = Field(min_length=1, max_length=256)
    """The base model's name on the hub, or the name of its folder."""
    revision: str = Field(max_length=256)
    keys: dict[str, Any]
    """The job's other settings that the host has set, by dotted key."""
    plan: dict[str, Any] = Field(default_factory=dict)
    """In gossip, once the founders have applied: the values chosen for keys that were left out."""
    adapter: dict[str, str] = Field(default_factory=dict)
    """In gossip, the hash of each file of ``model.adapter``, by the file's name."""


class Standing(Document):
    """The state of enrolment. It is the desk's answer on every route but ``AUTHORITY``."""

    format: Literal[1] = 1
    terms: Terms
    roster: Roster | None
    """None until the first version has been proposed."""
    applicants: list[Name]
    """Those who have applied, and are not yet members."""
    awaited: list[Name]
    """Those who are invited, and have not applied."""
    addresses: dict[Name, Address]
    """In gossip, where peers can be dialled."""
    version_in_run: int | None = None
    """The roster version whose nodes the coordinator lets in. None if it has begun no run."""
    second_server: Name | None = Field(None, exclude_if=lambda name: name is None)
    """Who is invited to run the second server. It is no member, though it may be ``awaited``."""


class Application(Document):
    """An invited organisation's public keys and, in gossip, where it can be dialled."""

    format: Literal[1] = 1
    card: Card
    address: Address | None = None
    summary: RowSummary | None = None
    """Figures about its rows, for the plan. A member may keep them to itself."""


class Signature(Document):
    """An organisation's signature on the proposed version of the roster."""

    format: Literal[1] = 1
    version: str
    """The id of the version that is signed."""
    signature: str = Field(max_length=128)


def authorisation(proof: Invitation | OrganisationKey) -> str:
    """Return the value of the header ``Authorization``."""
    if isinstance(proof, Invitation):
        return f"{BY_INVITATION} {proof.line}"
    claim = f"{proof.name} {int(time.time())}"
    return f"{BY_KEY} {claim} {proof.signer.sign(SIGNING_PURPOSE, claim)}"
