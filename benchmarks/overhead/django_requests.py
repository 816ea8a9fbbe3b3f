"""Fixed-work benchmark: a Django shop answers requests through its whole WSGI stack, with the usual
middleware, the ORM on SQLite, a template and a cache. Usage: [REQUESTS]."""

import io
import sys

import django
from django.conf import settings
from django.core.cache import cache
from django.core.wsgi import get_wsgi_application
from django.db import connection, models
from django.http import HttpResponse
from django.template import Context, Template
from django.urls import path

PRODUCTS, CATEGORIES = 20_000, 1000

settings.configure(
    SECRET_KEY="unused",
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
    MIDDLEWARE=[
        "django.middleware.security.SecurityMiddleware",
        "django.middleware.gzip.GZipMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
    ],
)
django.setup()


class Product(models.Model):
    name = models.CharField(max_length=80)
    category = models.IntegerField(db_index=True)
    price = models.DecimalField(max_digits=8, decimal_places=2)

    class Meta:
        app_label = "shop"


LISTING = Template(
    "<ul>{% for each in products %}<li>{{ each.name|title }}: {{ each.price }}{% endfor %}</ul>"
)


def listing(request, category):
    if (page := cache.get(category)) is None:
        products = Product.objects.filter(category=category).order_by("price")
        cache.set(category, page := LISTING.render(Context({"products": products})))
    return HttpResponse(page)


urlpatterns = [path("category/<int:category>", listing)]


def main():
    with connection.schema_editor() as editor:
        editor.create_model(Product)
    Product.objects.bulk_create(
        Product(name=f"product number {n}", category=n % CATEGORIES, price=n % 997)
        for n in range(PRODUCTS)
    )
    application, sent_bytes = get_wsgi_application(), 0
    for number in range(int(sys.argv[1]) if len(sys.argv) > 1 else 3000):
        request = {
            "REQUEST_METHOD": "GET",
            "PATH_INFO": f"/category/{number * number // 7 % CATEGORIES}",
            "HTTP_HOST": "shop",
            "HTTP_ACCEPT_ENCODING": "gzip",
            "wsgi.input": io.BytesIO(),
            "wsgi.url_scheme": "http",
        }
        response = application(request, lambda status, headers: None)
        assert response.status_code == 200
        sent_bytes += sum(map(len, response))
        response.close()
    print(sent_bytes)


if __name__ == "__main__":
    main()
