"""The custom call that chooses keys. `common/selection_call.h` decodes what is passed here."""

import jax

from ..operands import Inputs
from ..plain import xla_selection
from ..selection_operands import Criteria, SelectionOptions, chosen_type
from .buffers import ByToken, Grid
from .custom_call import custom_call


def select(
    platform: str, options: SelectionOptions, inputs: Inputs, criteria: Criteria
) -> jax.Array:
    if platform == "cuda":  # It has no kernel for this.
        return xla_selection.select(options, inputs, criteria)
    like = chosen_type(options, inputs, criteria)
    (chosen,) = custom_call(
        "select_keys",
        Grid(options.devices, like.shape[:-3], like.shape[-3]),
        [ByToken(inputs.query), ByToken(inputs.key), *criteria],
        [like],
        activation=options.activation or "",
        kernels=options.kernels(platform),
    )
    return chosen
