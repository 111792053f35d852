"""The safeguards of a call's arguments and random draws."""

BY_FILE = {
    "_draws/_own.py": [
        (
            "each example has its own draws",
            "keys = jax.random.fold_in(keys, word)",
            "pass",
            "a_constant_key_gives",
        ),
        (
            "each row of a person has its own draws",
            "jnp.append(identity, number)",
            "jnp.append(identity, 0 * number)",
            "each_row_of_a_person_has_its_own_draws",
        ),
        (
            "a loose draw is folded",
            "[folded(inputs[0], identity), *inputs[1:]]",
            "inputs",
            "a_global_generator_gives",
        ),
        (
            "a loose draw in a call or a loop is folded",
            "(inside or is_retyped):",
            "is_retyped:",
            "the_backward_pass_sees",
        ),
        (
            "a loose draw that cannot be folded is refused",
            "            if inside:",
            "            if False:",
            "a_draw_that_cannot_be_reached",
        ),
        (
            "a loose mask with no axis for the batch is refused",
            "list(filter(_may_be_dropout, shared))",
            "[]",
            "a_mask_with_no_axis",
        ),
        (
            "loose noise that cannot be compared is refused",
            "list(filter(_may_be_noise, _first_of_each_line(draws.values())))",
            "[]",
            "noise_in_a_loss_that_takes_only_one",
        ),
    ],
    "_draws/_loose.py": [
        (
            "a loose draw is found in a call",
            "for eqn in _jaxpr.with_inner(jaxpr.eqns))",
            "for eqn in jaxpr.eqns)",
            "the_backward_pass_sees",
        ),
        (
            "a loose draw is not hidden by a barrier",
            'if name == "optimization_barrier":',
            "if False:",
            "the_backward_pass_sees",
        ),
        (
            "a loose draw grows with the loop around it",
            "math.prod([*lengths, *draw.shape])",
            "math.prod(draw.shape)",
            "a_draw_that_grows",
        ),
    ],
}
