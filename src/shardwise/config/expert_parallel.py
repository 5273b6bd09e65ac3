"""The `expert_parallel` section."""

from typing import Annotated, Literal

from shardwise.config.block import Block, key
from shardwise.config.value_types import ANY_CASE, Count, Flag, PositiveAmount, PositiveCount

_CHECKED = "The model's own router decides, so another value than its own is an error."


class ExpertParallel(Block):
    enabled: Flag = key(True, "If false, the section has no effect.")
    autoep_size: Count = key(1, "The number of ranks among which each layer's experts are dealt out.")
    use_grouped_mm: Flag = key(True, "On GPUs in bf16, multiply for all of a rank's experts at once, not in a loop.")
    top_k: PositiveCount | Literal["auto"] = key("auto", f"Experts for each token. {_CHECKED}")
    score_func: Annotated[Literal["auto", "softmax", "sigmoid"], ANY_CASE] = key("auto", _CHECKED)
    score_apply: Annotated[Literal["auto", "pre", "post"], ANY_CASE] = key("auto", _CHECKED)
    route_norm: Flag | None = key(None, f"Whether a token's scores add up to 1. {_CHECKED}")
    route_scale: PositiveAmount = key(1.0, "If it is not 1, the same as `routed_scaling_factor`.")
    routed_scaling_factor: PositiveAmount | Literal["auto"] = key("auto", _CHECKED)
    num_expert_groups: PositiveCount | None = key(None, _CHECKED)
    num_limited_groups: PositiveCount | None = key(None, _CHECKED)

    @property
    def size(self) -> int:
        return max(1, self.autoep_size) if self.enabled else 1


def _each(names: str, text: str) -> dict[str, str]:
    return {f"expert_parallel.{name}": text for name in names.split()}


HINTS = {
    **_each(
        "preset_model moe_layer_pattern router_pattern expert_pattern expert_w1 expert_w2 expert_w3 num_experts_attr "
        "top_k_attr has_shared_experts shared_experts_pattern shared_experts_gate_pattern",
        "experts are found by transformers' interface for them, and the rest of the layer runs as it is",
    ),
    **_each(
        "comm_backend comm_num_sm comm_qp_margin comm_max_tokens_per_rank async_split_plan skip_recompute_combine "
        "validate_folding_routing",
        "tokens travel by one uneven all-to-all each way",
    ),
    **_each(
        "disable_triton_grouped_mm combine_impl row_weighting_impl gate_up_impl overlap_weight_grad "
        "deferred_dw_flush_period deferred_dw_rows_per_expert",
        "chooses among DeepSpeed's kernels for experts",
    ),
}
REFUSED = {
    **_each("expert_tensor_parallel_size", "an expert is not split; raise autoep_size, or use ZeRO stage 3"),
    **_each("load_balance_coeff", "set output_router_logits and router_aux_loss_coef in the model's config"),
    **_each("expert_activation", "the experts use their own; choose it in the model's config"),
}
