import mindspore as ms
from ranks import _CONTEXT

_CONTEXT.set_forkserver_preload(["torch._dynamo", "shardwise.engine.initialize", "mindspore", "pytest"])
ms.runtime.launch_blocking()  # for the oracle, whose threads would spin on a busy machine
