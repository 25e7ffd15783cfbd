"""The error for an operation that the Taylor engine does not support."""


class UnsupportedOperationError(NotImplementedError):
    """The loss depends on an operation whose higher derivatives the engine cannot compute."""

    def __init__(self, operation: str) -> None:
        super().__init__(operation)
        self.operation = operation

    def __str__(self) -> str:
        return (
            f"The Taylor engine has no rule for {self.operation}, and the loss depends on it. "
            "Rewrite it with other PyTorch operations, or use finite differences with "
            'method="auto" or method="central".'
        )
