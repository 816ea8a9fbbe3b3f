import functools
import os
import time

from flask import Flask, request

app = Flask(__name__)
CATALOG = []
for _ in range(120):  # a slow start
    CATALOG.extend(os.urandom(1000) for _ in range(500))
    time.sleep(0.1)
AUDIT = []
# With the dict around it, an entry takes about 250 bytes more than its body.
BODY_BYTES = int(os.environ.get("ENTRY_BYTES", "2950")) - 250


@functools.lru_cache(maxsize=500)
def page(item):
    return os.urandom(4000).hex()


@app.after_request
def audit(response):
    entry = {"at": time.time(), "body": os.urandom(BODY_BYTES)}
    if "LEAK" in os.environ:
        AUDIT.append(entry)
    return response


@app.get("/item")
def item():
    return page(request.args["id"])


@app.get("/report")
def report():
    return str(len([b"x" * (100_000 + n) for n in range(int(request.args["n"]) * 10)]))
