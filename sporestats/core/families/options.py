"""From the options `family`, `loss` and `link` to the families that a model fits."""

from dataclasses import replace
from typing import Any

from sporestats.core.errors import OptionError, check_choice, format_list
from sporestats.core.families.base import Family
from sporestats.core.families.builtin import Binomial, Gamma, Gaussian, Huber, Poisson, Relative

FAMILIES: dict[str, type[Family]] = {
    family.name: family for family in (Gaussian, Binomial, Poisson, Gamma, Relative, Huber)
}
_LOSSES = {family.loss_name: family for family in FAMILIES.values() if family.loss_name}
_FAMILY_NAMES = [name for name in FAMILIES if name not in _LOSSES]


def resolve_families(
    family: Any = "gaussian", loss: Any = "squared", link: Any = None, *, is_convex: bool = False
) -> tuple[Family, ...]:
    """Return one family for each link to try, with a log link before an identity link.

    With `is_convex`, only a family's default link is valid.
    """
    check_choice("loss", loss, _LOSSES)
    if isinstance(family, Family):
        instance, own_link = family, family.link
    else:
        name = family if isinstance(family, str) else type(family).__name__.lower()
        check_choice("family", name, _FAMILY_NAMES)
        instance = FAMILIES[name]()
        own_link = instance.link if isinstance(family, str) else type(family.link).__name__.lower()
    if loss != "squared":
        if not instance.is_least_squares or own_link != "identity":
            raise OptionError(f"loss={loss!r} needs the default family, not {instance.name!r}.")
        instance = _LOSSES[loss]()
        own_link = "auto" if isinstance(instance, Relative) else instance.link
    links = instance.links[:1] if is_convex else instance.links
    if (link := own_link if link is None else link) == "auto":
        return tuple(replace(instance, link=name) for name in sorted(links, reverse=True))
    if not isinstance(link, str) or link not in links:
        raise OptionError(
            f"With {instance.label}, link must be {format_list(links)} or 'auto' in this model, "
            f"not {link!r}."
        )
    return (replace(instance, link=link),)
