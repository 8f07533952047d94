"""The PaddlePaddle front end.

`framework.py` classifies Paddle's objects, and `layers.py`, `optimizers.py` and `tensors.py`
describe them. What Paddle's parallelisms add to these is in `parallel/`, which is where a new
sharding layout starts. Paddle's private attributes are touched only by `private.py`, `internals.py`
and the module that adapts each parallelism.
"""

from anyshard.frameworks.paddle.framework import Paddle

FRAMEWORK = Paddle()
