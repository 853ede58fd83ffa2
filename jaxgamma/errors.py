"""The one error that means bad input. Any other is a bug, and keeps its traceback."""


class InputError(ValueError):
    """What the user gave cannot be used. The text names the place, the cause and the way out.

    It is a `ValueError`.

    >>> try:
    ...     jg.markov_chain([[0.5, 0.5]])
    ... except jg.InputError as error:
    ...     print(error)
    transition has shape (1, 2), but a chain needs [..., S, S].
    """
