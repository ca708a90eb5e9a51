"""Reports the share of a folder's JSON schemas that are refused as a reply's constraint, and why.

A file holds a schema, or an object with the keys "schema" and "tests", as those of jsonschemabench's MaskBench do.
"""

import argparse
import json
import re
import tempfile
from collections import defaultdict
from pathlib import Path

from corral.config.options import Options
from corral.core.errors import InvalidRequestError
from corral.core.vocab import Vocab
from corral.engine.output.parser import plain_parsers
from corral.llama.model import Model
from tests import tiny

# What differs between two refusals of one kind: quotations, addresses, patterns and numbers.
_PARTICULARS = re.compile(r"""".*?"|'.*?'|\S*[/#]\S*|\d+""")


def refusal(path: Path, vocab: Vocab) -> str | None:
    """Return the error with which a request under the file's schema is refused, if it is."""
    schema = json.loads(path.read_bytes())
    if isinstance(schema, dict) and schema.keys() >= {"schema", "tests"}:
        schema = schema["schema"]
    try:
        plain_parsers(Options(json_schema=schema), vocab, tenant="")
    except InvalidRequestError as error:
        return str(error).removeprefix("The constraint cannot be enforced: ")
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of .json files, at any depth")
    parser.add_argument("--model", type=Path, help="a GGUF file whose vocabulary to use, not a tiny one")
    parser.add_argument("--verbose", action="store_true", help="also print each refusal")
    args = parser.parse_args()
    if not (paths := sorted(args.folder.rglob("*.json"))):
        parser.error(f"{args.folder} holds no .json file.")
    with tempfile.TemporaryDirectory() as scratch:
        model = Model(args.model or tiny.write(Path(scratch, "tiny.gguf")))
        by_cause: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            if error := refusal(path, model.vocab):
                by_cause[_PARTICULARS.sub("_", error)[:60]].append(path)
                if args.verbose:
                    print(f"{path.name}: {error}", flush=True)
    refused = sum(map(len, by_cause.values()))
    print(f"{refused} of {len(paths)} schemas are refused ({refused / len(paths):.1%}).")
    for cause, files in sorted(by_cause.items(), key=lambda item: -len(item[1])):
        print(f"{len(files):5}  {cause:60}  such as {files[0].name}")


if __name__ == "__main__":
    main()
