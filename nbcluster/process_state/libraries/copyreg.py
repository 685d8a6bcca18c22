"""The rules that the notebook has given to `copyreg.pickle`."""

import copyreg

from nbcluster.process_state.libraries.registrations import Registration, Registrations

_table = copyreg.dispatch_table
_rules = Registrations(
    lambda: (Registration(cls, {"reduce": reduce}) for cls, reduce in list(_table.items())),
    lambda new: copyreg.pickle(new.cls, new.arguments["reduce"]),
    lambda old: _table.pop(old.cls),
    _table.copy,
)
ENTRIES = [_rules.entry("copyreg's rules", "copyreg")]
