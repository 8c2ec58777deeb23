"""Works out one cause for each group of failures, from stored results alone."""

from opcheck.causes.cause import Cause, CauseGroup, Kind
from opcheck.causes.grouping import group_by_cause
from opcheck.causes.text import describe_group, format_failures

__all__ = ["Cause", "CauseGroup", "Kind", "describe_group", "format_failures", "group_by_cause"]
