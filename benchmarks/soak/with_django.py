import os

from django.conf import settings
from django.core.cache import cache
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse
from django.urls import path

settings.configure(
    SECRET_KEY="unused",
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    DATABASES={
        "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:", "CONN_MAX_AGE": 60}
    },
    CACHES={
        "default": {
            "BACKEND": "django.core.cache.backends.locmem.LocMemCache",
            "OPTIONS": {"MAX_ENTRIES": 900},
        }
    },
)
CATALOG = [os.urandom(1000) for _ in range(40_000)]


def item(request):
    key = "item" + request.GET["id"]
    if (value := cache.get(key)) is None:
        with connection.cursor() as cursor:
            cursor.execute("select hex(randomblob(4000))")
            value = cursor.fetchone()[0]
        cache.set(key, value)
    return HttpResponse(value)


def report(request):
    return HttpResponse(str(len([b"x" * (100_000 + n) for n in range(int(request.GET["n"]) * 10)])))


urlpatterns = [path("item", item), path("report", report)]
app = get_wsgi_application()
