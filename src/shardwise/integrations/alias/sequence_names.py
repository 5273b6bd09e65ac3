"""DeepSpeed's names for sequence parallelism and tiling, in the form of the table in `names`."""

_ULYSSES = "shardwise.integrations.alias.ulysses"
_GROUPS = "shardwise.parallel.script_groups"


def _getters(*kinds: str) -> list[str]:
    return [f"get_{kind}_parallel_{what}" for kind in kinds for what in ("group", "rank", "world_size")]


SEQUENCE_NAMES = {
    "runtime.sequence_parallel.parallel_state_sp": {
        name: f"{_GROUPS}:{name}" for name in ("initialize_sequence_parallel", *_getters("sequence", "sequence_data"))
    },
    "runtime.sequence_parallel.ulysses_sp": {
        **{name: f"{_ULYSSES}:{name}" for name in ("UlyssesSPAttentionHF", "UlyssesSPDataLoaderAdapter")},
        **{
            name: f"shardwise.integrations.alias.tiling:{name}"
            for name in ("SequenceTiledCompute", "TiledFusedLogitsLoss", "TiledMLP", "sequence_tiled_compute")
        },
    },
    "sequence.layer": {"DistributedAttention": f"{_ULYSSES}:DistributedAttention"},
    "utils.groups": {
        **{f"_{name}": f"{_GROUPS}:{name}" for name in _getters("sequence", "sequence_data", "data")},
        **{
            spelling: f"{_GROUPS}:{name}"
            for name in _getters("tensor_model")
            for spelling in (name, name.replace("tensor_", ""))
        },
        "_get_model_parallel_world_size": f"{_GROUPS}:get_tensor_model_parallel_world_size",
    },
}
