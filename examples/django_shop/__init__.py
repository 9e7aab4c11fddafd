"""A Django view whose tools use the ORM for the signed-in user alone: python -m examples.django_shop"""
