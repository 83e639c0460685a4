"""What the commands outside ask of a sandbox's first process."""

import msgspec


class Inject(msgspec.Struct, tag=True):
    node: str
    gpu: int
    messages: list[str]
    linger: float
    logged: bool
    announced: bool  # by NVML's events


class ListGpus(msgspec.Struct, tag=True):
    node: str


class SignalDaemon(msgspec.Struct, tag=True):
    node: str
    number: int


class StartDaemon(msgspec.Struct, tag=True):
    node: str


class AskPlaces(msgspec.Struct, tag=True):
    """Answered with the descriptors, in the first process, of each node's namespaces and root."""


Request = Inject | ListGpus | SignalDaemon | StartDaemon | AskPlaces
