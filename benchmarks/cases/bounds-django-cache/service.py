"""Django's default cache backend fills towards its MAX_ENTRIES: 3000 x 20 KB, so about 60 MB."""

import os
import time

from django.conf import settings

settings.configure(
    CACHES={
        "default": {
            "BACKEND": "django.core.cache.backends.locmem.LocMemCache",
            "OPTIONS": {"MAX_ENTRIES": 3000},
        }
    }
)
from django.core.cache import cache  # noqa: E402

for request in range(1000):
    cache.set(f"item{request}", os.urandom(20000))
    time.sleep(0.05)
