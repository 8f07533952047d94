"""What the sandbox's fork server does once, beyond `support.preload`. It makes no request."""

import anyshard.storage.object.store  # noqa: F401

from . import kills, test_command_line, test_fine_tuning  # noqa: F401

test_fine_tuning.lora(0)  # peft imports every quantization library when it builds its first model
