"""The maximum size of the draws, as in docs/limits.md. The largest arrays take a few GB."""

MAX_DRAWS = 10_000_000
MAX_PARAMETERS = 100_000
MAX_VALUES = 200_000_000


def check_max_size(num_draws: int, num_parameters: int) -> None:
    check_num_parameters(num_parameters)
    if num_draws > MAX_DRAWS or num_draws * num_parameters > MAX_VALUES:
        raise ValueError(
            f"There are {num_draws:,} draws of {num_parameters:,} parameters. The limits are "
            f"{MAX_DRAWS:,} draws and {MAX_VALUES:,} values in all. Thin the draws."
        )


def check_num_parameters(num_parameters: int) -> None:
    if num_parameters > MAX_PARAMETERS:
        raise ValueError(
            f"One draw has {num_parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            "Check chain_axis, leave derived quantities out, or integrate some parameters out."
        )
