from typing import Any

from jbayes.cli.options import AsJson, ModelPath, Policy
from jbayes.cli.terminal import MOST_SHOWN, number, print_json, print_table, say


def show(model_path: ModelPath, policy: Policy, as_json: AsJson = False) -> None:
    """Print a model's priors, losses and densities.

    Example: jbayes show configs/fish.toml
    """
    from jbayes.persistence.description import describe
    from jbayes.persistence.saved import checksum, load
    from jbayes.support.labels import listing

    model = (saved := load(model_path)).replace(**policy.changes())
    if as_json:
        print_json(describe(model) | {"actions": model.actions})
        return
    say(repr(model.density))
    say(f"Checksum: {checksum(saved)}")
    header = ["", *model.classes]
    if model.ignored:
        say(f"Ignored features: {listing([(model.features or range(model.n_features))[at] for at in model.ignored])}")
    print_policy(model)
    for title, cells in model.family.parameter_tables(model.features or range(model.n_features)):
        print_table(title, header, cells, MOST_SHOWN)
    if model.n_classes == 2 and not (model.budget and model.budget.needs_columns):
        cuts, actions, _ = model.thresholds()
        title = f"Action by likelihood ratio p(x|{model.classes[0]}) / p(x|{model.classes[1]})"
        print_table(title, ["", "from", "to"], zip(actions, [0, *cuts], [*cuts, float("inf")], strict=True))


def print_policy(model: Any) -> None:
    from jbayes.decision.row_policy import apply_policy

    (model, by_row), header = apply_policy(model, None), ["", *model.classes]
    if (keyed := by_row.priors) is None:
        print_table("Priors", header, [("prior", *model.priors)], MOST_SHOWN)
    else:
        print_table(f"Priors, by {keyed.column}", header, zip(keyed.keys, *keyed.table.T, strict=True), MOST_SHOWN)
    losses = ((action, *row) for action, row in zip(model.actions, model.real_costs, strict=True))
    print_table("Loss, by action (down) and true class (across)", header, losses, MOST_SHOWN)
    for action, true_class, column, times in by_row.cells:
        say(f"The loss of {model.actions[action]} for {model.classes[true_class]} adds {number(times)} times {column}.")
    if (budget := model.budget) is not None:
        row = (model.actions[budget.action], *model.loss_matrix[budget.action])
        print_table("To keep to a budget, the rule decides as if this were the loss", header, [row], MOST_SHOWN)
    if model.calibration is not None:
        temperature, offsets = model.calibration
        print_table(f"Calibration, at temperature {number(temperature)}", header, [("offset", *offsets)], MOST_SHOWN)
    if model.outlier_level is not None:
        say(f"Rows with a typicality below {number(model.outlier_level)} are rejected.")
