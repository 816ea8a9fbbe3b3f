"""JSON Schemas made from the model. `python -m memwhy.render.schema FOLDER` writes them."""

import sys
from pathlib import Path

import msgspec

from memwhy.model.comparison import Bisection, Comparison
from memwhy.model.forecast import Forecast
from memwhy.model.report import Report
from memwhy.model.trying import Trials
from memwhy.render.json import render_json

RESULTS = {
    "report": Report,
    "compare": Comparison,
    "bisect": Bisection,
    "forecast": Forecast,
    "try": Trials,
}


def schema_of(name: str) -> bytes:
    """Return the JSON Schema of one command's `--json` output. `name` is a key of `RESULTS`."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return render_json(dialect | msgspec.json.schema(RESULTS[name]))


if __name__ == "__main__":
    for each in RESULTS:
        Path(sys.argv[1], f"{each}.schema.json").write_bytes(schema_of(each))
