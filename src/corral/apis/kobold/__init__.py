"""KoboldAI's API, with what KoboldCpp adds to it."""
