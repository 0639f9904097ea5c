"""How to tell a column that only identifies or counts the rows, and so is no feature."""

import re

# An identifier has nine distinct values in ten rows. Fewer rows than the bound cannot show that.
_FEWEST_IDENTIFIERS, _IDENTIFIER_SHARE = 20, 0.9

# The names that pandas, readr and Arrow give to a saved index, and those that may as well belong to real data.
_INDEX = r"(?i)unnamed: [0-9.]+|\.\.\.1|__index_level_0__|"
is_named_index = re.compile(_INDEX).fullmatch
may_count_rows = re.compile(_INDEX + "|index|idx|level_0|_c0|column_1|row_?(id|names?|num|number)?").fullmatch


def is_identifier(distinct: int, present: int, is_named: bool = False) -> bool:
    """Under the name of an identifier, two rows are enough to show that it is one."""
    return distinct >= max(2 if is_named else _FEWEST_IDENTIFIERS, _IDENTIFIER_SHARE * present)
