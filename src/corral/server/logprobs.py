"""Log-probabilities in the shape of OpenAI's chat, which the other dialects took over."""

from collections.abc import Iterable

from corral.apis.common.encoding import Json
from corral.core.events import Logprob


def scored(entries: Iterable[Logprob], *, with_ids: bool = False) -> list[Json]:
    def token(entry: Logprob) -> Json:
        told = {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.piece)}
        return {"id": entry.token, **told} if with_ids else told

    return [token(entry) | {"top_logprobs": [*map(token, entry.top)]} for entry in entries]
