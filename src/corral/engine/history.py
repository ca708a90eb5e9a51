"""What a model's requests leave for later ones, beside the cache. One tenant never sees another's."""

from collections import defaultdict

from corral.engine.prompts.stories import SmartContext
from corral.engine.structured_output.constraint import Constraint


class SessionState:
    def __init__(self) -> None:
        self.stories: defaultdict[str, SmartContext] = defaultdict(SmartContext)
        self._grammars: dict[str, tuple[str, Constraint | None]] = {}

    def leave_grammar(self, tenant: str, grammar: str, unfinished: Constraint | None) -> None:
        self._grammars[tenant] = grammar, unfinished

    def resume_grammar(self, tenant: str, grammar: str) -> Constraint | None:
        last, unfinished = self._grammars.get(tenant, ("", None))
        return unfinished.copy() if unfinished and last == grammar else None
