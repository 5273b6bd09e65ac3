"""A run on several machines, each of which is given the same command."""

from dataclasses import asdict, dataclass

from shardwise.errors import ConfigError


@dataclass(frozen=True)
class Machines:
    """torchrun's flags. The number of machines is fixed, since the steps are planned before they meet."""

    nnodes: int = 1
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    rdzv_backend: str | None = None
    rdzv_endpoint: str | None = None
    rdzv_id: str | None = None
    rdzv_conf: str | None = None
    local_addr: str | None = None

    def __post_init__(self) -> None:
        if self.node_rank and self.node_rank >= self.nnodes:
            raise ConfigError(
                f"--node-rank is {self.node_rank}, but {self.nnodes} machine(s) count from 0; see --nnodes"
            )
        if self.nnodes > 1 and not self.rdzv_endpoint and (self.master_addr is None or self.node_rank is None):
            raise ConfigError("several machines need --master-addr and --node-rank, or --rdzv-endpoint")

    @property
    def cluster(self) -> dict[str, object] | None:
        """As `launch` takes them."""
        given = {name.replace("_", "-"): value for name, value in asdict(self).items() if value is not None}
        return given if self.nnodes > 1 else None
