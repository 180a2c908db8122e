"""State that the objects built on one `Accelerator` share."""

from typing import Self

from accelerate import Accelerator


class PerAccelerator:
    """An instance is kept on its accelerator, the one object that a recipe passes to `Run`, loaders and helpers."""

    @classmethod
    def of(cls, accelerator: Accelerator) -> Self:
        attributes, name = vars(accelerator), f"plainloop_{cls.__name__}"
        if name not in attributes:
            attributes[name] = cls()
        return attributes[name]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # an Accelerator can be pickled, and process groups and loaders cannot
