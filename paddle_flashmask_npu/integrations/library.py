"""`Library`: everything that the shared hooks need to know about PaddleNLP or PaddleFormers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from paddle import nn


@dataclass(frozen=True, kw_only=True)
class Quirk:
    """What the layers of one model class need beyond their library's usual route to our attention.

    Attributes:
        package: The class lives in ``<library>.transformers.<package>.modeling``.
        class_name: Its name. Subclasses have the quirk too.
        check: ``check(layer)`` raises a ValueError for a setting that we can't serve. It runs before anything changes.
        repair: ``repair(layer, model)`` mends a fault that the layer has with its own attention too. It runs before
            the hooks are put on, and the probe's reference gets it as well.
        mend: ``mend(layer, model)`` changes the layer, once the whole ``model`` has its usual hooks.

    The last two make their changes with the functions of `patches`, so that ``disable`` undoes them.
    """

    package: str
    class_name: str
    check: Callable[[nn.Layer], None] | None = None
    repair: Callable[[nn.Layer, nn.Layer], None] | None = None
    mend: Callable[[nn.Layer, nn.Layer], None] | None = None


class Library(ABC):
    """One training library. What differs between its models belongs in a `Quirk`, and not here.

    Attributes:
        name: The name of its Python package.
        quirks: What single model classes need.
        drops_zero_losses: Whether its mean loss leaves out every token whose loss has rounded to 0.
    """

    drops_zero_losses: bool

    def __init__(self, name: str, quirks: tuple[Quirk, ...]) -> None:
        self.name = name
        self.quirks = quirks

    @abstractmethod
    def ignores_indices(self, model: nn.Layer) -> bool:
        """Return whether a model that is not enabled would drop packed indices without an error."""

    @abstractmethod
    def is_token_mean_loss(self, layer: nn.Layer) -> bool:
        """Return whether this layer is the library's cross-entropy, which takes the mean over a batch's labels."""

    def mend_loss(self, layer: nn.Layer) -> None:  # noqa: B027
        """Make a layer give 0 for a batch with no label, if it is the library's cross-entropy and does not already."""

    def is_model(self, layer: nn.Layer) -> bool:
        """Return whether the layer is one of the library's ``PretrainedModel`` classes, or of a subclass."""
        return _is_a(layer, f"{self.name}.transformers.model_utils", "PretrainedModel")

    def quirks_of(self, layer: nn.Layer) -> list[Quirk]:
        """Return the quirks of this layer's class."""
        prefix = f"{self.name}.transformers"
        return [quirk for quirk in self.quirks if _is_a(layer, f"{prefix}.{quirk.package}.modeling", quirk.class_name)]


def _is_a(layer: nn.Layer, module: str, class_name: str) -> bool:
    """Return whether the layer is an instance of a class, without importing that class."""
    return any(kind.__name__ == class_name and kind.__module__ == module for kind in type(layer).__mro__)
