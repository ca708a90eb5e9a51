"""What a model's requests leave for later ones, beside the cache. One tenant never sees another's."""

from collections import defaultdict

from corral.engine.prompts.stories import Stories
from corral.engine.structured_output.constraint import Constraint


class History:
    def __init__(self) -> None:
        self.stories: defaultdict[str, Stories] = defaultdict(Stories)
        self._grammars: dict[str, tuple[str, Constraint | None]] = {}

    def leave_grammar(self, tenant: str, grammar: str, unfinished: Constraint | None) -> None:
        self._grammars[tenant] = grammar, unfinished

    def resume_grammar(self, tenant: str, grammar: str) -> Constraint | None:
        last, unfinished = self._grammars.get(tenant, ("", None))
        return unfinished.copy() if unfinished and last == grammar else None
