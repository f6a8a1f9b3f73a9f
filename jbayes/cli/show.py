from typing import TYPE_CHECKING

from jbayes.cli.options import AsJson, ModelPath, Policy, with_option_groups
from jbayes.cli.terminal import number, print_json, print_table, say

if TYPE_CHECKING:
    from jbayes.classifier import Classifier

_MOST_FEATURES_SHOWN = 50


@with_option_groups
def show(model_path: ModelPath, policy: Policy, as_json: AsJson = False) -> None:
    """Print a model's priors, losses and densities.

    Example: jbayes show configs/fish.toml
    """
    from jbayes.io.families import family_name

    model = policy.load(model_path)
    if as_json:
        density = {name: getattr(model.density, name) for name in model.density.leaf_names}
        fields = ("classes", "actions", "features", "priors", "loss", "reject_cost")
        print_json(
            {name: getattr(model, name) for name in fields}
            | {"density": {"family": family_name(model.density), **density}}
        )
        return
    say(repr(model.density))
    header = ["", *model.classes]
    print_table("Priors", header, [("prior", *model.priors)])
    losses = ((action, *row) for action, row in zip(model.actions, model.loss_matrix, strict=True))
    print_table("Loss, by action (down) and true class (across)", header, losses)
    _print_features(model)
    if model.n_classes == 2:
        _print_thresholds(model)


def _print_features(model: "Classifier") -> None:
    import numpy as np

    density = model.density
    variances = density.variances if hasattr(density, "variances") else np.diagonal(density.cov, 0, -2, -1)
    deviations = np.sqrt(np.broadcast_to(variances, density.means.shape))
    names = (model.features or range(model.n_features))[:_MOST_FEATURES_SHOWN]
    rows = (
        (
            name,
            *(f"{number(mean)} ({number(deviation)})" for mean, deviation in zip(means, spreads, strict=True)),
        )
        for name, means, spreads in zip(names, density.means.T, deviations.T, strict=False)
    )
    print_table("Mean (standard deviation)", ["", *model.classes], rows)
    if len(names) < model.n_features:
        say(f"  and {model.n_features - len(names):,} more features: see --json")


def _print_thresholds(model: "Classifier") -> None:
    cuts, actions, _ = model.thresholds()
    title = f"Action by likelihood ratio p(x|{model.classes[0]}) / p(x|{model.classes[1]})"
    print_table(title, ["", "from", "to"], zip(actions, [0, *cuts], [*cuts, float("inf")], strict=True))
