"""CodeGate's inference engine, whose keywords and results are those of llama-cpp-python."""
