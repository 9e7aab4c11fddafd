"""Each request has a `request_id`, which the conversation must remember for good."""

from functools import partial

from . import yiem

build = partial(yiem.build, with_request_ids=True)
