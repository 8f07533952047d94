"""What the Trainers of PaddleNLP and of its successor, PaddleFormers, have in common."""
