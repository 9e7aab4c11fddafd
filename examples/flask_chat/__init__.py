"""A chat page that streams, shows tool activity, and asks before it orders: python -m examples.flask_chat"""
