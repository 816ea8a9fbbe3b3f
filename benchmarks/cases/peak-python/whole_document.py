"""Load a large JSON document whole, to count its records."""

import json
import pathlib
import time

with open("places.json", "w") as file:
    file.write("[")
    file.writelines(
        f'{{"time": "{n:013}", "lat": {n}.5, "lon": {n}.25}},' for n in range(1_000_000)
    )
    file.write("{}]")
text = pathlib.Path("places.json").read_text()
count = len(json.loads(text))
del text
pathlib.Path("places.json").unlink()
time.sleep(2)
