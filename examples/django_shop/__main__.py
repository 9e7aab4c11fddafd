"""A throwaway project around the view, and one customer who talks to it."""

import re
import secrets
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import django
from django.conf import settings
from django.core.management import call_command
from django.test import Client

from examples.sommelier.model import real_model, text_of
from yiemagent.testing import tool_call


def stand_in(request: dict[str, Any]) -> Any:
    last = request["messages"][-1]
    if last["role"] == "tool":
        return text_of(last)
    number = re.search(r"\d+", text_of(last))
    return tool_call("cancel_order", order_id=int(number[0])) if number else tool_call("my_orders")


def main(folder: Path) -> None:
    settings.configure(
        SECRET_KEY=secrets.token_hex(),
        ALLOWED_HOSTS=["testserver"],
        ROOT_URLCONF="examples.django_shop.views",
        INSTALLED_APPS=[f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")] + [__package__],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.middleware.csrf.CsrfViewMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "shop.db"}},
        DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
        SHOP_LLM=real_model() or stand_in,
        SHOP_CHATS=folder / "chats.db",
    )
    django.setup()
    call_command("migrate", run_syncdb=True, verbosity=0)
    from django.contrib.auth.models import User

    customer, neighbour = User.objects.create(username="customer"), User.objects.create(username="neighbour")
    customer.orders.create(wine="Chablis")
    neighbour.orders.create(wine="Barolo")
    client = Client()
    client.force_login(customer)
    for text in ["Cancel order 1.", "Cancel order 2.", "What have I ordered?"]:
        reply = client.post("/chat", {"text": text, "token": secrets.token_hex()}).json()
        print(f"Customer: {text}\nShop: {reply['content'][0]['text']}")
    print(f"The neighbour's order is {'cancelled' if neighbour.orders.get().cancelled else 'untouched'}.")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
