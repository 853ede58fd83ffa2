"""Loading and saving, by a file's extension."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.io.archive import PathLike, read_archive, write_archive
from jaxgamma.io.delimited import read_delimited, write_delimited
from jaxgamma.io.frames import holds_times, read_frame, read_sequences
from jaxgamma.io.log import read_log
from jaxgamma.io.matrix import read_matrix
from jaxgamma.io.reader import read_table
from jaxgamma.io.sheet import LOG, Sheet, Wanted
from jaxgamma.io.table import in_order, model_of, table_rows
from jaxgamma.io.workbook import read_workbook, write_workbook
from jaxgamma.model.dynamics import require_rows
from jaxgamma.model.mdp import MDP
from jaxgamma.solvers.trajectories import Trajectory

_WORKBOOKS = ".xlsx", ".xlsm"
_OTHER_WORKBOOKS = ".xls", ".xlsb", ".ods", ".numbers"
_OTHER_FORMATS = (
    r"\.(mat|npy|json|pkl|pickle|h5|hdf5|parquet|feather|rds|rdata|dta|sav|zip|gz|pdf|docx)"
)
_VALUES = "probabilities", "counts", "rates"
_NOT_A_TABLE = "reward= and columns= pick the columns of a table, and this file is not one."
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


@contextlib.contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    """Puts the file's name in front of a complaint about it."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error


def _name_and_suffix(source: Any) -> tuple[Any, str]:
    is_path = isinstance(source, str | os.PathLike)
    return (source, Path(source).suffix.lower()) if is_path else ("the data frame", "")


def _read_sheet(source: Any, wanted: Wanted, sheet: Any, encoding: str | None) -> Sheet:
    name, suffix = _name_and_suffix(source)
    if sheet is not None and suffix not in _WORKBOOKS:
        raise InputError("only a workbook has sheets.")
    if encoding is not None and (name is not source or suffix in _WORKBOOKS):
        raise InputError("only a text file has an encoding.")
    if suffix in _OTHER_WORKBOOKS:
        raise InputError("this kind of workbook cannot be read. Save it as .xlsx or CSV.")
    if re.fullmatch(_OTHER_FORMATS, suffix):
        raise InputError(
            f"jaxgamma does not read {suffix} files. It reads CSV, TSV, .xlsx and .npz."
        )
    if suffix in _WORKBOOKS:
        return read_workbook(source, wanted, sheet)
    if name is source:
        return read_delimited(source, wanted, encoding)
    return read_frame(source, wanted)


class Reading(NamedTuple):
    """The arguments that a table and a log have in common."""

    discount: Any = None
    columns: Any = None
    encoding: str | None = None
    sheet: str | int | None = None
    states: Any = None
    actions: Any = None
    usual_discount: float | None = None
    """For rewards that come with no discount."""


def read(source: Any, how: Reading, reward: str, values: Any) -> tuple[MDP, dict[str, np.ndarray]]:
    """The model, and any other arrays saved with it."""
    discount, columns, encoding, sheet, states, actions, usual_discount = how
    name, suffix = _name_and_suffix(source)
    with _naming(name):
        wanted = Wanted().titled(columns)
        if reward != "reward":
            wanted = wanted.titled(dict(wanted.columns) | {"reward": str(reward)})
        if values not in (None, *_VALUES):
            raise InputError(f"values is {values!r}, but it must be one of {', '.join(_VALUES)}.")
        if suffix == ".npz":
            if wanted.columns:
                raise InputError(_NOT_A_TABLE)
            if any(x is not None for x in (sheet, values, encoding, states, actions)):
                raise InputError("an archive takes no sheet, values, encoding, states or actions.")
            return read_archive(source, discount)
        cells = _read_sheet(source, wanted, sheet, encoding)
        if cells.is_matrix and wanted.columns:
            raise InputError(_NOT_A_TABLE)
        if cells.is_matrix:
            found = read_matrix(cells, values)
        else:
            found = read_table(cells, wanted, discount is None, values)
        return model_of(in_order(found, states, actions), name, discount, usual_discount), {}


def load(
    path: Any,
    *,
    discount: Any = None,
    reward: str = "reward",
    sheet: str | int | None = None,
    columns: Mapping[str, str | None] | None = None,
    values: str | None = None,
    encoding: str | None = None,
    states: int | Iterable[Any] | None = None,
    actions: int | Iterable[Any] | None = None,
) -> MDP:
    """Read a model from an `.npz` archive, a CSV or TSV file, an `.xlsx` sheet or a data frame.

    A *table* has a row for each transition, with the columns `state`, `next_state` and
    `probability` (or `from`, `to` and `prob`), and optionally `action`, `reward`, `discount` and
    `terminated`, which marks the steps that end the episode.
    An action with no rows in a state is unavailable there, and repeated next states add up.

    In a *matrix*, each row is the current state, and sums to 1 or to 100. It may have the names of
    the states along the top, down the side, or both.

    In both, a state with no rows is terminal. A warning names those states, and anything that was
    forgiven, such as rounded probabilities. A workbook needs the extra `tables`.

    Args:
        path: The file, or a data frame of pandas or Polars.
        discount: The discount of every step that does not end the episode, in place of the file's.
            It is needed if the file has a reward but no discount. For a model in continuous time,
            it is the discount of one jump.
        reward: The title of the column that holds the reward.
        sheet: A workbook's sheet, by name or from 0; by default the one that holds a model.
        columns: A dict from our titles to those of the file, such as `{"state": "origin"}`. None
            says that the file has no such column.
        values: What the numbers are: `"probabilities"`, `"counts"` or `"rates"`. A column with the
            title `count` or `rate` says so itself, and so does a generator's negative diagonal.
        encoding: That of a text file. The default is UTF-8, UTF-16 or else Windows-1252.
        states: The names of the states in their order, or their number if the names are 0, 1, 2, ….
            A name that is not listed is an error. By default, a categorical column gives the order.
            Otherwise whole numbers are in numeric order, and other names in the order in which they
            appear.
        actions: The same for the actions.

    Raises:
        ValueError: For a table that is bad or ambiguous, naming the row and the cause.

    >>> jg.save("cliff.csv", jg.examples.cliff())
    >>> jg.load("cliff.csv").states
    ('low', 'middle', 'high')
    """
    how = Reading(discount, columns, encoding, sheet, states, actions)
    return read(path, how, reward, values)[0]


def from_log(
    source: Any,
    *,
    discount: Any = None,
    columns: Mapping[str, str | None] | None = None,
    interval: Any = None,
    time_format: str | None = None,
    encoding: str | None = None,
    states: int | Iterable[Any] | None = None,
    actions: int | Iterable[Any] | None = None,
) -> MDP:
    """Estimate a model by counting the steps in a log.

    A log of visits has the columns `id`, `time` and `state`, and its rows may be in any order. A
    step goes from one row of an `id` to its next row in time. Times are numbers or dates. With a
    column `next_state`, each row is a step instead.

    A missing state, such as an empty cell or NA, breaks the sequence. A state that no step leaves
    is terminal. With the columns `action` and `reward`, a row holds those of the step that leaves
    it. An action that was never seen in a state is unavailable. A warning names whatever is unused.

    Args:
        source: A CSV, TSV or `.xlsx` file; a data frame of pandas or Polars; a list or a Series of
            states; or a list of such sequences.
        discount: As for `MDP`. The default is the log's column `discount`, or else 1.
        columns: As for `load`.
        interval: The gap in time that is one step, so that longer gaps are not counted. It is a
            number or, for dates, a `timedelta` or text such as `"1 week"` or `"3 months"`. With
            `"any"`, every gap is a step. It is needed if visits seem to be missing: that is, if
            most gaps are the shortest one, and the others are multiples of it.
        time_format: A format of `strptime`, such as `"%d/%m/%Y"`. It is needed if no usual format
            fits all the times, or if two do and give different steps.
        encoding: As for `load`.
        states: As for `load`.
        actions: As for `load`.

    Raises:
        ValueError: For a bad row, or two rows with the same `id` and `time`.

    >>> import pandas as pd
    >>> log = pd.DataFrame({"id": 7, "time": [1, 2, 3, 4], "state": ["dry", "dry", "wet", "dry"]})
    >>> print(jg.from_log(log).transition[:, 0])
    [[0.5 0.5]
     [1.  0. ]]
    """
    how = Reading(discount, columns, encoding, None, states, actions, usual_discount=1.0)
    return count_steps(source, how, interval, time_format)


def count_steps(source: Any, how: Reading, interval: Any, time_format: str | None) -> MDP:
    """It is as deep in the stack as `read`, so that a notice points at the user's line."""
    discount, columns, encoding, sheet, states, actions, usual_discount = how
    if isinstance(source, Trajectory):
        raise InputError("A trajectory is no log yet. Write from_log(to_frame(mdp, trajectory)).")
    index = getattr(source, "index", None) if hasattr(source, "to_frame") else None
    if index is not None and (any(index.names) or index.nlevels > 1 or holds_times(index)):
        source = source.to_frame("state")  # The index of this Series holds its times or ids.
    is_frame = hasattr(source, "lazy") or hasattr(source, "columns")
    is_table = is_frame or isinstance(source, str | os.PathLike | Mapping)
    is_list = not is_table and hasattr(source, "__len__")
    with _naming(name := "the sequence" if is_list else _name_and_suffix(source)[0]):
        wanted = LOG.titled(columns)
        cells = read_sequences(source) if is_list else _read_sheet(source, wanted, sheet, encoding)
        found = read_log(cells, wanted, interval, time_format, discount is None)
        return model_of(in_order(found, states, actions), name, discount, usual_discount)


def save(path: PathLike, mdp: MDP) -> None:
    """Write a model as `.npz`, `.csv`, `.tsv` or `.xlsx`, in a form that `load` reads.

    An `.npz` archive keeps everything exactly, including batches. A table keeps one model, with its
    terminal states and with the order of its names, unless those are whole numbers out of order.

    An old file is replaced only when the new one is complete. If the format cannot hold the model,
    a `ValueError` is raised.

    >>> jg.save("models.npz", jg.random_mdp(jax.random.key(0), 4, 2, batch=(10,)))
    >>> len(jg.load("models.npz"))
    10
    """
    suffix = Path(path).suffix.lower()
    with _naming(path):
        require_rows(mdp, "save")
        if suffix == ".npz":
            write_archive(path, mdp)
        elif suffix in _DELIMITERS:
            write_delimited(path, table_rows(mdp), _DELIMITERS[suffix])
        elif suffix == ".xlsx":
            write_workbook(path, table_rows(mdp))
        else:
            raise InputError("the name must end in .npz, .csv, .tsv or .xlsx.")
