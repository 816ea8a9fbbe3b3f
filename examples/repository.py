"""A service whose cached method keeps every client alive. Usage: python repository.py SECONDS"""

import functools
import sys
import time

REQUESTS_PER_SECOND = 25


def fetch(url):
    return url.encode() * 8000


class Repository:
    def __init__(self, url):
        self.archive = fetch(url)

    @functools.cache  # noqa: B019
    def first_byte(self):
        return self.archive[0]


def main():
    start = time.monotonic()
    for request in range(int(float(sys.argv[1]) * REQUESTS_PER_SECOND)):
        Repository(f"https://example.org/{request:05}").first_byte()
        time.sleep(max(0.0, start + request / REQUESTS_PER_SECOND - time.monotonic()))


if __name__ == "__main__":
    main()
