from django.conf import settings
from django.db import models


class Wine(models.Model):
    name = models.CharField(max_length=100, unique=True)
    price = models.PositiveIntegerField(help_text="In dollars, for a bottle")
    bottles = models.PositiveIntegerField()
    goes_with = models.CharField(max_length=200)
    taste = models.CharField(max_length=200)


class Order(models.Model):
    customer = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="orders")
    wine = models.ForeignKey(Wine, models.PROTECT)
    bottles = models.PositiveIntegerField()

    class Meta:
        permissions = (("approve_order", "Can approve, edit and deny orders"),)
