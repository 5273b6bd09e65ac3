from ranks import _CONTEXT

_CONTEXT.set_forkserver_preload(["torch._dynamo", "shardwise.engine.initialize", "mindspore", "pytest"])
