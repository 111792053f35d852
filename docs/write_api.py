"""Writes api.md from the docstrings: `python docs/write_api.py`."""

import inspect
import itertools
import os
import pathlib
import re
import textwrap
from collections.abc import Callable, Iterator
from types import ModuleType

import optix_ops

os.environ["KERAS_BACKEND"] = "jax"

Member = Callable[..., object] | property

HEADING = """# API reference

`python docs/write_api.py` makes this page from the docstrings. All other names are private.
`f(...)` stands for the function that `f` returns.
"""
# The sections of a docstring that list `name: description`, and their titles on the page.
LISTS = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}
# The types that users get and never make, whose arguments are no part of the API.
ONLY_RETURNED = (
    optix_ops.ClippedGrad,
    optix_ops.Diagnosis,
    optix_ops.Explanation,
    optix_ops.Private,
    optix_ops.RefusedError,
    optix_ops.Statement,
    optix_ops.keras.History,
)


def public() -> Iterator[tuple[str, Member]]:
    """Every public function, class, method and property, by its name under `optix_ops`.

    A function that makes a gradient function is followed by that function, and its methods.
    """
    returned = returned_functions()
    for name, member in (*exported(optix_ops), *exported(optix_ops.keras, "keras.")):
        yield name, member
        if name in returned:
            yield f"{name}(...)", returned[name]
            yield from methods(type(returned[name]), f"{name}(...).")


def exported(module: ModuleType, prefix: str = "") -> Iterator[tuple[str, Member]]:
    for name in module.__all__:
        member = getattr(module, name)
        if isinstance(member, ModuleType):
            yield from exported(member, f"{name}.")
        else:
            yield prefix + name, member
            if inspect.isclass(member):
                yield from methods(member, f"{prefix}{name}.")


def methods(owner: type, prefix: str) -> Iterator[tuple[str, Member]]:
    """The public methods and properties that a class defines itself."""
    for name in vars(owner):
        member = getattr(owner, name, None)
        is_method = inspect.isfunction(member) or isinstance(member, property)
        if is_method and not name.startswith(("_", "tree_")):
            yield prefix + name, member


def returned_functions() -> dict[str, Member]:
    """A gradient function of each kind, by the name of what makes it. None is ever called."""

    def loss(params: float, batch: float) -> float:
        return params * batch

    plan = optix_ops.PrivacyPlan(
        num_examples=10, batch_size=1, clip_norm=1.0, delta=1e-5, noise_multiplier=1.0, steps=1
    )
    return {
        "PrivacyPlan.clipped_grad": plan.clipped_grad(loss),
        "PrivacyPlan.clipped_value_and_grad": plan.clipped_value_and_grad(loss),
        "clipped_grad": optix_ops.clipped_grad(loss, 1.0),
        "clipped_value_and_grad": optix_ops.clipped_value_and_grad(loss, 1.0),
        "local_grad": optix_ops.local_grad(loss, 2),
        "local_value_and_grad": optix_ops.local_value_and_grad(loss, 2),
        "sparse_grad": optix_ops.sparse_grad(loss),
        "sparse_value_and_grad": optix_ops.sparse_value_and_grad(loss),
    }


def signature(member: Member) -> str:
    """The parameters with their defaults, and without annotations."""
    if isinstance(member, property) or member in ONLY_RETURNED:
        return ""
    parameters = inspect.signature(member).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub("<function .*? at .*?>", "...", str(inspect.Signature(bare)))


def markdown(docstring: str) -> str:
    """A docstring in Google's style as Markdown."""
    # A section is a title that ends in a colon, and the indented lines right below it.
    parts = re.split(r"^([A-Z]\w+):\n((?: .*\n)(?: .*\n|\n)*)", docstring + "\n", flags=re.M)
    blocks = [paragraphs(parts[0])]
    for title, body, after in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        render = bullets if title in LISTS else paragraphs
        blocks += [
            f"**{LISTS.get(title, title)}**",
            render(textwrap.dedent(body)),
            paragraphs(after),
        ]
    return "\n\n".join(filter(None, blocks))


def bullets(text: str) -> str:
    """`name: description`, with further lines indented, as one item of a list."""
    items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", text.strip()))
    return "\n".join(f"- `{name}`: {escaped(description)}" for name, _, description in items)


def paragraphs(text: str) -> str:
    """Prose as it is, and doctests and indented formulas as blocks of code."""

    def language(paragraph: str) -> str:
        if paragraph.lstrip().startswith(">>>"):
            return "pycon"
        return "text" if paragraph.startswith(" ") else ""

    blocks = []
    for name, group in itertools.groupby(re.split(r"\n{2,}", text.strip("\n")), language):
        joined = "\n\n".join(group)
        blocks.append(f"```{name}\n{textwrap.dedent(joined)}\n```" if name else escaped(joined))
    return "\n\n".join(blocks)


def escaped(prose: str) -> str:
    """Outside backticks, `*` is a product and `<` a comparison, and neither is markup."""
    return re.sub(r"(`[^`]*`)|[*<]", lambda found: found[1] or "\\" + found[0], prose)


def entry(name: str, member: Member) -> str:
    is_nested = "." in name.removeprefix("ragged.")
    lines = [f"{'###' if is_nested else '##'} {name}", f"```py\n{name}{signature(member)}\n```"]
    # A returned function is described by what returns it.
    if not name.endswith("(...)"):
        lines.append(markdown(inspect.getdoc(member) or ""))
    return "\n\n".join(lines) + "\n"


def page() -> str:
    # The methods of all clipped gradients are shown once, as those of `ClippedGrad`.
    entries = [entry(name, member) for name, member in public() if "(...)." not in name]
    return "\n".join([HEADING, *entries])


if __name__ == "__main__":
    pathlib.Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
