"""Runs `corral.llama.build_info`, which `corral doctor` still starts by this name."""

from corral.llama.build_info import main

if __name__ == "__main__":
    main()
