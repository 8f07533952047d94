"""Which of PaddleNLP's weights are fused. Its live layers and its files are split alike."""


def parts_cut_apart(path: str) -> int:
    """Into how many equal parts PaddleNLP divides a tensor before it cuts each among the ranks."""
    if "gate_up_fused_proj" in path.split("."):
        return 2
    return 3 if path.startswith("qwen.h.") and ".c_attn." in path else 1
