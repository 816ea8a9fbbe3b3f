"""load_servers.py redis|memcached|jupyter SECONDS: light, steady use of the server at port 8000."""

import json
import random
import socket
import sys
import time
import urllib.request
import uuid
from collections.abc import Iterator

ADDRESS, TOKEN = ("127.0.0.1", 8000), "token=soak"
draw = random.Random(1)


def requests(a_second: float) -> Iterator[None]:
    deadline = time.monotonic() + float(sys.argv[2])
    while time.monotonic() < deadline:
        yield
        time.sleep(draw.expovariate(a_second))


def connect() -> socket.socket:
    while True:
        try:
            return socket.create_connection(ADDRESS)
        except ConnectionRefusedError:
            time.sleep(0.5)


def use_cache(command: str) -> None:
    """The keys are too many to fit, so the server fills up to its limit."""
    with connect().makefile("rwb") as line:
        for _ in requests(20):
            value = draw.randbytes(draw.randrange(200, 2000)).hex()
            key = f"key{draw.randrange(1_000_000)}"
            line.write(command.format(key=key, size=len(value), value=value).encode())
            line.flush()
            line.readline()


def use_jupyter() -> None:
    import websocket

    connect().close()
    url = "{}://{}:{}/api/kernels".format("{}", *ADDRESS)
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    kernel = json.load(fetch(f"{url.format('http')}?{TOKEN}", b"{}"))["id"]
    channels = f"{url.format('ws')}/{kernel}/channels?{TOKEN}"
    line = websocket.create_connection(channels, socket=connect())
    for _ in requests(0.2):
        code = f"rows = [str(n) for n in range({draw.randrange(100_000)})]; print(len(rows))"
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "version": "5.3"}
        message = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
        line.send(json.dumps(message | {"content": {"code": code, "silent": False}}))
        while json.loads(line.recv())["msg_type"] != "execute_reply":
            pass
        fetch(f"{url.format('http')}?{TOKEN}").read()


match sys.argv[1]:
    case "redis":
        use_cache("SET {key} {value}\r\n")
    case "memcached":
        use_cache("set {key} 0 0 {size}\r\n{value}\r\n")
    case "jupyter":
        use_jupyter()
