"""`shardwise finetune`: `prepare` checks everything in one process, then `worker` trains on each rank."""
