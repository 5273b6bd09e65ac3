"""The errors that Shardwise raises on purpose."""


class ShardwiseError(Exception):
    """Base of every error below."""


class ConfigError(ShardwiseError, ValueError):
    """A config or an argument cannot be used as written."""


class UsageError(ShardwiseError, RuntimeError):
    """A call that would train the wrong thing if it were allowed."""


class RankMismatchError(ShardwiseError, RuntimeError):
    """Ranks made calls that cannot be reconciled. Raised on every rank."""


class RankLostError(ShardwiseError, RuntimeError):
    """Another rank died, or did not answer within the timeout."""


class NonFiniteGradientsError(ShardwiseError, FloatingPointError):
    """Gradients keep overflowing, and skipping more steps cannot help."""


class CheckpointError(ShardwiseError, RuntimeError):
    """A checkpoint cannot be written, or is damaged, or does not fit the model. Raised on every rank."""


class OffloadError(ShardwiseError, OSError):
    """The disk that state is offloaded to is full or cannot be written. Raised on every rank."""
