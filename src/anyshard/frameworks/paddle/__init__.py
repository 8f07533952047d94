"""The PaddlePaddle front end.

`framework.py` classifies Paddle's objects, and `layers.py`, `optimizers.py` and `tensors.py`
describe them. What Paddle's parallelisms add to these is in `parallel.py`, which is where a new
sharding layout starts. Only `private.py` touches Paddle's private attributes.
"""

from anyshard.frameworks.paddle.framework import Paddle

FRAMEWORK = Paddle()
