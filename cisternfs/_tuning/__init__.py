"""From traces to advice: `cisternfs tune` without its command line. Importing this loads numpy."""

from cisternfs._tuning._advice import Advice, advise
from cisternfs._tuning._page import page
from cisternfs._tuning._report import as_json, print_report
from cisternfs._tuning._sources import trace_files
from cisternfs._tuning._study import Study

__all__ = ["Advice", "Study", "advise", "as_json", "page", "print_report", "trace_files"]
