import json
import os

from yiemagent.django import DjangoStore, thread_scope

DATABASES = json.loads(os.environ["PROJECT_DATABASES"])
CHAT_ALIAS = "chats" if "chats" in DATABASES else "default"
CHAT_STORE = DjangoStore(CHAT_ALIAS)  # a settings module may build one
CHAT_SCOPE = thread_scope

SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "tests.django.project.urls"
STATIC_URL = "/static/"
INSTALLED_APPS = [f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes", "sessions", "messages")]
INSTALLED_APPS += ["yiemagent.django"]
MIDDLEWARE = [
    "django.middleware.gzip.GZipMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": PROCESSORS},
    }
]
