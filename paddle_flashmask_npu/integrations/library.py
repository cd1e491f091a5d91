"""`Library`: everything that the shared hooks need to know about PaddleNLP or PaddleFormers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

from paddle import nn


class Family(NamedTuple):
    """The names of a model's classes in ``<library>.transformers.<package>.modeling``."""

    package: str
    decoder: str
    attention: str
    language_model: str


@dataclass(frozen=True, kw_only=True)
class Quirk:
    """What the layers of one model class need beyond their library's usual route to our attention.

    Attributes:
        package: The class lives in ``<library>.transformers.<package>.modeling``.
        class_name: Its name. Subclasses have the quirk too.
        check: ``check(layer)`` raises a ValueError for a setting that we can't serve. It runs before anything changes.
        mend: ``mend(layer, model)`` changes the layer, once the whole ``model`` has its usual hooks. It makes its
            changes with the functions of `patches`, so that ``disable`` undoes them.
    """

    package: str
    class_name: str
    check: Callable[[nn.Layer], None] | None = None
    mend: Callable[[nn.Layer, nn.Layer], None] | None = None


class Library(ABC):
    """One training library. What differs between its models belongs in a `Quirk`, and not here.

    Attributes:
        name: The name of its Python package.
        version: The release that is served.
        families: The models that are served.
        quirks: What single model classes need.
        drops_zero_losses: Whether its mean loss leaves out every token whose loss has rounded to 0.
    """

    name: str
    version: str
    drops_zero_losses: bool

    def __init__(self, *, families: tuple[Family, ...], quirks: tuple[Quirk, ...]) -> None:
        self.families = families
        self.quirks = quirks

    @abstractmethod
    def route_decoder(self, decoder: nn.Layer, backend: str | None) -> None:
        """Make each layer of a decoder call our attention, with the `LayerSettings` that its config asks for."""

    @abstractmethod
    def ignores_indices(self, model: nn.Layer) -> bool:
        """Return whether a model that is not enabled would drop packed indices without an error."""

    @abstractmethod
    def is_token_mean_loss(self, layer: nn.Layer) -> bool:
        """Return whether this layer is the library's cross-entropy, which takes the mean over a batch's labels."""

    def mend_loss(self, criterion: nn.Layer) -> None:  # noqa: B027
        """Make the library's cross-entropy give 0 for a batch with no label, if it does not already."""

    def is_a(self, layer: nn.Layer, package: str, class_name: str) -> bool:
        """Return whether the layer is an instance of one of the library's model classes, without importing it."""
        wanted = (f"{self.name}.transformers.{package}.modeling", class_name)
        return any((kind.__module__, kind.__name__) == wanted for kind in type(layer).__mro__)

    def quirks_of(self, layer: nn.Layer) -> list[Quirk]:
        """Return the quirks of this layer's class."""
        return [quirk for quirk in self.quirks if self.is_a(layer, quirk.package, quirk.class_name)]

    def check_version(self) -> None:
        """Raise a ValueError unless the installed release is the one that is served."""
        installed = import_module(self.name).__version__
        # Builds from the development branch add ".post" and a date to the last release's number.
        if installed.partition(".post")[0] != self.version:
            raise ValueError(
                f"{self.name} {installed} is not supported, as its models may treat masks otherwise than "
                f"{self.version} does; run pip install {self.name}=={self.version}"
            )
