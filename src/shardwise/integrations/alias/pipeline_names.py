"""DeepSpeed's names for pipeline parallelism, in the form of the table in `names`."""

_HERE = "shardwise.integrations.alias.pipelines"
_MODULE = {name: f"shardwise:{name}" for name in ("LayerSpec", "PipelineModule", "TiedLayerSpec")}
_TOPOLOGY = {"ProcessTopology": f"{_HERE}:ProcessTopology"}
_V_SHAPED = {"DualPipeVModule": f"{_HERE}:DualPipeVModule"}

PIPELINE_NAMES = {
    "pipe": _MODULE | _V_SHAPED,
    "runtime.pipe": _MODULE | _TOPOLOGY,
    "runtime.pipe.dualpipev": _V_SHAPED,
    "runtime.pipe.module": _MODULE,
    "runtime.pipe.topology": _TOPOLOGY
    | {name: f"{_HERE}:{name}" for name in ("PipeDataParallelTopology", "PipeModelDataParallelTopology")},
}
