"""The names of Adam's state. Checkpoints use PyTorch's for the moments, whoever wrote them."""

FIRST_MOMENT = "exp_avg"
SECOND_MOMENT = "exp_avg_sq"
MAX_SECOND_MOMENT = "max_exp_avg_sq"  # with AMSGrad

# Which quantizer suits each.
MOMENTS = {FIRST_MOMENT: "first", SECOND_MOMENT: "second", MAX_SECOND_MOMENT: "second"}

# By the name of Paddle's accumulator. PaddleNLP's files add "_0" to it.
FROM_PADDLE = {"moment1": FIRST_MOMENT, "moment2": SECOND_MOMENT, "moment2_max": MAX_SECOND_MOMENT}

# PyTorch counts steps. Paddle keeps each beta to the power of the next step's number.
STEP = "step"
POWERS = ("beta1_pow_acc", "beta2_pow_acc")
