"""The files of other programs, read in place: LocalAI's (which are ours too), KoboldCpp's, Ollama's and the hub's."""
