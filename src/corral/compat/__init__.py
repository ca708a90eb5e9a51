"""Stand-ins for other programs' engines: CodeGate's class, KoboldAI United's backend and the line protocol."""
