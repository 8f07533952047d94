"""The PaddlePaddle front end."""

from anyshard.frameworks.paddle.framework import Paddle

FRAMEWORK = Paddle()
