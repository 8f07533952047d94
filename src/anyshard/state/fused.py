"""Which of PaddleNLP's weights are fused. Its live layers and its files are split alike."""


def parts_cut_apart(path: str) -> int:
    """How many equal parts of a weight tensor parallelism cuts among the ranks, each on its own.

    That is 2 for fused gate and up projections, 3 for Qwen's fused Q, K and V, and otherwise 1.
    """
    if "gate_up_fused_proj" in path.split("."):
        return 2
    return 3 if path.startswith("qwen.h.") and ".c_attn." in path else 1
