"""Settings that every peer of a run shares."""

from typing import Literal

from pydantic import Field

from fedrobust.settings import Settings


class Gossip(Settings):
    graph: Literal["auto", "complete", "ring", "regular", "resampled"] = "auto"
    """Whom each peer listens to. `auto` is `complete` up to 32 organisations, then `resampled`."""
    degree: int | None = Field(None, ge=1, le=1000)
    """Each peer's neighbours in a `regular` or `resampled` graph. By default `2⌈log₂ n⌉`."""
    epoch: int = Field(1, ge=1)
    """For how many steps a `resampled` graph stands."""
    similarity: bool = True
    """Give organisations whose updates are nearly the same one place between them."""
    retry: float = Field(5.0, ge=0.05)
    """Seconds after which a peer asks again for what has not come. Other waits scale with it."""
