"""``SecondServerLink``: where a coordinator's request waits for the second server to fetch it.

The second server opens no port. It polls the desk for an ``Errand``, and posts its answer there.
Meanwhile the merge is put off, and the server's loop goes on.
"""

import asyncio
import time
from collections.abc import Callable

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from fedrobust.errors import RefusedError, quote
from fedrobust.hiding.masks import WORD
from fedrobust.hiding.merging import AnswerPendingError
from fedrobust.hiding.second_server import Request
from fedrobust.identity.roster import Roster
from fedrobust.runtimes.second_server import ANSWER, LONG_POLL_SECONDS, REFUSAL, Errand
from fedrobust.runtimes.server import https

_POLL_SECONDS = 0.05
_MAX_SKETCHES_BYTES = 1 << 24
_MAX_REASON_CHARACTERS = 200


class SecondServerLink:
    """The server's loop calls ``ask``, and the desk's thread calls ``respond``."""

    def __init__(self, roster: Callable[[], Roster]) -> None:
        self._roster = roster
        self._errand: Errand | None = None
        self._replies: dict[str, tuple[str, bytes]] = {}
        """The kind and the content of the reply to the latest errand, under that errand's id."""

    @property
    def is_waiting(self) -> bool:
        return self._open_errand() is not None

    def ask(self, request: Request) -> bytes:
        """Return the answer to ``request`` if it has come. Otherwise leave the request here."""
        errand = Errand(roster=self._roster(), request=request)
        self._errand = errand
        if errand.id not in self._replies:
            raise AnswerPendingError
        kind, content = self._replies[errand.id]
        if kind == REFUSAL:
            raise RefusedError(quote(content.decode(errors="replace"), _MAX_REASON_CHARACTERS))
        return content

    async def respond(self, request: HttpRequest) -> Response:
        """Serve the second server, which the desk has authenticated."""
        if request.method == "GET":
            return await self._hand_out_errand()
        errand = self._open_errand()
        if errand and request.query_params.get("errand") == errand.id:
            limit = WORD.itemsize * errand.request.turn.size + _MAX_SKETCHES_BYTES
            content = await https.read_body(request, limit)
            self._replies = {errand.id: (request.query_params.get("kind", ANSWER), content)}
        return Response(status_code=204)

    async def _hand_out_errand(self) -> Response:
        deadline = time.monotonic() + LONG_POLL_SECONDS
        while time.monotonic() < deadline:
            errand = self._open_errand()
            if errand:
                return Response(errand.model_dump_json(), media_type="application/json")
            await asyncio.sleep(_POLL_SECONDS)
        return Response(status_code=204)

    def _open_errand(self) -> Errand | None:
        errand = self._errand
        return errand if errand and errand.id not in self._replies else None
