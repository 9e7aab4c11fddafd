"""A wine shop's chat, on stored runs: python -m examples.flask_chat"""
