"""Labels each review in a CSV file, and prints those that the model was least sure of, for a person to check.

python examples/label_table.py reviews.csv labelled.csv [MODEL]
"""

import csv
import sys
from pathlib import Path

import corral


def main(reviews: str, labelled: str, model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    with corral.Engine() as engine:
        corral.run_table(
            engine,
            reviews,
            labelled,
            model=model,
            system="Give the sentiment of the review.",
            prompt="Review: {text}",
            labels=["positive", "negative"],
        )
    with Path(labelled).open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if not row["error"]]
    for row in sorted(rows, key=lambda row: float(row["probability"]))[:10]:
        print(f"{float(row['probability']):.2f} {row['label']}: {row['text']}")


if __name__ == "__main__":
    main(*sys.argv[1:])
