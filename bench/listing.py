"""Times the listing of many models: `python -m bench.listing MODEL.gguf [COUNT]`.

Half of the models are GGUF files, and half are YAML files that each name their own weights. All the weights are
links to MODEL.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from corral.catalog import Catalog

YAML = """\
name: described-{number}
context_size: 4096
stopwords: [<|im_end|>, </s>]
parameters: {{model: .weights/{number}.gguf, temperature: 0.7}}
template:
  chat: "{{{{.Input -}}}}<|im_start|>assistant\\n"
  chat_message: "<|im_start|>{{{{.RoleName}}}}\\n{{{{.Content}}}}<|im_end|>"
"""


def fill(folder, model, count):
    (folder / ".weights").mkdir(parents=True)
    for number in range(count):
        (folder / (".weights" if number % 2 else "") / f"{number}.gguf").symlink_to(model)
        if number % 2:
            (folder / f"{number}.yaml").write_text(YAML.format(number=number))


def report(label, work):
    start = time.perf_counter()
    work()
    print(f"{label:40}{time.perf_counter() - start:7.3f} s")


def main(model, count="1000"):
    with tempfile.TemporaryDirectory() as scratch:
        home, folder = Path(scratch, "home"), Path(scratch, "models")
        fill(folder, Path(model).resolve(), int(count))
        catalog = Catalog(home, [folder])
        report("First listing", catalog.list)
        assert [info.problem for info in catalog.list()] == [None] * int(count)
        report("Again, as a server does", catalog.list)
        report("Finding one by name", lambda: catalog.find("described-1"))
        command = [sys.executable, "-m", "corral", "list", "--models-dir", folder]
        options = {
            "env": {**os.environ, "CORRAL_HOME": str(home)},
            "stdout": subprocess.DEVNULL,
            "check": True,
        }
        report("Again, as a new `corral list`", lambda: subprocess.run(command, **options))


if __name__ == "__main__":
    main(*sys.argv[1:])
