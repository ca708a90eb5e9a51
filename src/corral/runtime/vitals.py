"""What is counted of a model, over all the workers that it has had."""

from dataclasses import dataclass

from corral.core.stats import EngineStats


@dataclass
class ModelCounters:
    loads: int = 0
    load_seconds: float = 0
    crashes: int = 0
    restarts: int = 0
    """The loads that followed a crash."""
    prompt_tokens: int = 0
    reply_tokens: int = 0
    has_crashed: bool = False
    """Since its last load."""

    def loaded(self, seconds: float) -> None:
        self.loads += 1
        self.load_seconds += seconds
        self.restarts += self.has_crashed
        self.has_crashed = False

    def crashed(self) -> None:
        self.crashes += 1
        self.has_crashed = True

    def advance(self, before: EngineStats, now: EngineStats) -> None:
        """A pause or a rewind takes tokens back, and they count again when they are computed again."""
        self.prompt_tokens += max(now.prompt_tokens - before.prompt_tokens, 0)
        self.reply_tokens += max(now.reply_tokens - before.reply_tokens, 0)
