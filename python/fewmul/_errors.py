"""The kinds of `fewmul.Error`. They have ONNX Runtime's names, so its callers' handlers work."""

from fewmul._native import Error

# ONNX Runtime raises a plain `RuntimeError` for some causes of the first two kinds.


class Fail(Error, RuntimeError):
    """A failure of no other kind."""


class InvalidArgument(Error, RuntimeError):
    """An input, an output's name, an index in the data or an option does not suit the model."""


class InvalidValue(InvalidArgument, ValueError):
    """An invalid argument for which ONNX Runtime may raise a `ValueError`."""


class InvalidType(InvalidArgument, TypeError):
    """An argument of the wrong type."""


class NoSuchFile(Error):
    """The model's file does not exist."""


class InvalidProtobuf(Error):
    """The file is no model, or is damaged."""


class InvalidGraph(Error):
    """The model breaks ONNX's rules."""


class NotImplemented(Error):
    """The model, or a call, needs what fewmul does not have."""


class RuntimeException(Error):
    """There is not enough memory."""


class EPFail(Error):
    """A device is missing, or has failed."""


# fewmul raises none of these. They are here for the handlers that name them.


class DeviceReset(Error): ...


class EngineError(Error): ...


class ModelLoadCanceled(Error): ...


class ModelLoaded(Error): ...


class ModelRequiresCompilation(Error): ...


class NoModel(Error): ...


class NotFound(Error): ...
