from django.conf import settings
from django.db import models


class Order(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="orders")
    wine = models.CharField(max_length=100)
    cancelled = models.BooleanField(default=False)
