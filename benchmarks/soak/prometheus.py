"""A real Prometheus with the example rules, which scrapes each service's metrics file."""

import json
import socket
import subprocess
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RULES = Path(__file__).resolve().parents[2] / "examples" / "service" / "alerts.yml"


class Files(SimpleHTTPRequestHandler):
    extensions_map = {".prom": "text/plain; version=0.0.4"}  # noqa: RUF012

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def scraping(folder: Path, names: Iterable[str]) -> Iterator[Callable[[str], list[dict]]]:
    """Each service has its `m.prom` in a folder of its name. Gives a function that runs a query."""
    files = ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=folder))
    threading.Thread(target=files.serve_forever, daemon=True).start()
    targets = [{"targets": [f"127.0.0.1:{files.server_port}"]}]
    config = {
        "global": {"scrape_interval": "5s", "evaluation_interval": "5s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [
            {"job_name": name, "metrics_path": f"/{name}/m.prom", "static_configs": targets}
            for name in names
        ],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(expression: str) -> list[dict]:
        fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        answer = fetch(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}")
        return [each["metric"] for each in json.load(answer)["data"]["result"]]

    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += [f"--web.listen-address={address}", "--log.level=error"]
    with subprocess.Popen(command, cwd=folder) as server:
        try:
            yield query
        finally:
            server.terminate()
            files.shutdown()
