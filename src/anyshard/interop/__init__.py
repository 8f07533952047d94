"""Other tools' checkpoints: reading, writing and translating them."""

import logging

log = logging.getLogger("anyshard")
