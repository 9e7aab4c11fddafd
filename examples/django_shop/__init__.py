"""A wine shop in Django, with a login, a chat that takes orders, and a manager who approves them.

Start it with: python -m examples.django_shop
"""
