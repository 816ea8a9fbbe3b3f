"""Usage: steady_load.py PORT PATH SERVER... Starts the server, and keeps sending it requests."""

import contextlib
import subprocess
import sys
import time
import urllib.request

port, path, *server = sys.argv[1:]
subprocess.Popen(server, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
while True:
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", b'{"key": "YQ=="}')
    with contextlib.suppress(OSError), opener.open(request) as answer:
        print(len(answer.read()), flush=True)
    time.sleep(0.01)
