"""An organisation's requests to the host's enrolment desk, and how it comes to trust that host.

Only the form of the desk's answers is checked here. Callers must check the roster in them.
"""

import ssl
from contextlib import closing
from pathlib import Path

import httpx
from pydantic import ValidationError

from fedrobust.errors import InputError, RefusedError
from fedrobust.identity import documents
from fedrobust.identity.keyring import OrganisationKey
from fedrobust.identity.roster import Document, Version
from fedrobust.identity.signing import digest
from fedrobust.runtimes import https, sockets
from fedrobust.runtimes.enrolment import messages
from fedrobust.runtimes.enrolment.invitations import Invitation
from fedrobust.runtimes.enrolment.messages import Signature, Standing, Terms
from fedrobust.runtimes.https import LinkLostError

_MAX_CERTIFICATE_BYTES = 1 << 16


class DeskClient(https.Client):
    """A client of the enrolment desk.

    Its methods raise ``RefusedError`` with the desk's reason, or ``LinkLostError`` if the request
    is worth making again.
    """

    def ask(
        self,
        proof: Invitation | OrganisationKey,
        route: str = messages.ROOT,
        body: Document | None = None,
    ) -> Standing:
        """Post ``body``, if there is one, and return the state of enrolment.

        ``proof`` shows who is asking: an unused invitation, or a member's or an applicant's key.
        """
        content = body.model_dump_json().encode() if body else None
        answer = self.fetch(proof, route, content, limit=documents.MAX_BYTES)
        try:
            return Standing.model_validate_json(answer)
        except ValidationError:
            raise InputError(
                f"The answer of {self.address} is not of format 1. Upgrade fedrobust."
            ) from None

    def sign(self, key: OrganisationKey, version: Version) -> Standing:
        """Send the organisation's signature on a proposed version of the roster."""
        signature = Signature(version=version.id, signature=version.signature(key.signer))
        return self.ask(key, messages.SIGNATURE, signature)

    def adapter_files(self, key: OrganisationKey, terms: Terms, max_bytes: int) -> dict[str, bytes]:
        """Download the files of the adapter that ``terms`` name, and check their hashes."""
        contents = {}
        for route, name in messages.ADAPTER_FILES.items():
            content = self.fetch(key, route, limit=max_bytes)
            if len(content) > max_bytes:
                raise InputError("The host's adapter is over policy.max_megabytes. Raise that key.")
            if digest(content) != terms.adapter.get(name):
                raise InputError(
                    f"The host's {name} is not the one in the terms that you agreed to. Run the "
                    "same command again, to see the new terms."
                )
            contents[name] = content
        return contents

    def fetch(
        self,
        proof: Invitation | OrganisationKey,
        route: str,
        content: bytes | None = None,
        *,
        limit: int,
    ) -> bytes:
        """Post ``content``, if there is any, and return the answer, up to just over ``limit``."""
        headers = {"authorization": messages.authorisation(proof)}
        method = "POST" if content else "GET"
        with self.request(method, route, headers=headers, content=content) as response:
            if response.status_code == httpx.codes.FORBIDDEN:
                raise RefusedError(https.failure_reason(response))
            if response.is_server_error or response.status_code == httpx.codes.TOO_MANY_REQUESTS:
                raise LinkLostError(https.failure_reason(response))
            if not response.is_success:
                reason = https.failure_reason(response)
                raise InputError(f"{self.address} turned this away: {reason}.")
            return https.read_body(response, limit)


def fetch_authorities(invitation: Invitation, company: Path | None, proxy: str | None) -> str:
    """Return the certificate authorities to trust for an invitation's host, as PEM.

    They are the one that the invitation pins, which is fetched from the host, and that of any
    ``company`` that inspects TLS. With neither, the result is empty: trust the system's.
    """
    company_pem = ""
    if company:
        sockets.client_context(str(company))  # refuses a file that is not a PEM certificate
        company_pem = company.read_text(errors="replace")
    if not invitation.authority:
        return company_pem

    # The host cannot be verified yet. This request holds no secret, and its answer is checked
    # against the hash in the invitation.
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname = False
    unverified.verify_mode = ssl.CERT_NONE
    with (
        closing(https.Client(invitation.address, unverified, proxy)) as client,
        client.request("GET", messages.AUTHORITY) as response,
    ):
        if not response.is_success:
            raise LinkLostError(https.failure_reason(response))
        host_pem = https.read_body(response, _MAX_CERTIFICATE_BYTES)
    if digest(host_pem) != invitation.authority:
        raise InputError(
            f"The certificate of {invitation.address} is not the one that the invitation pins. The "
            "invitation has been altered, or somebody else answers there. Ask its sender."
        )
    return host_pem.decode(errors="replace") + company_pem


def context_trusting(pem: str) -> ssl.SSLContext:
    """Return TLS settings that trust these authorities, or the system's if ``pem`` is empty."""
    # A bundle's comments may be in any script, and OpenSSL takes only ASCII.
    ascii_pem = pem.encode("ascii", "ignore").decode()
    return ssl.create_default_context(cadata=ascii_pem or None)
