"""Telling the user, once for each, of the settings that remote work does not get."""

from collections.abc import Callable

from nbcluster.process_state import encoding, environment, local_modules
from nbcluster.process_state.encoding import State
from nbcluster.process_state.registry import describe


class Caveats:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._told: set[tuple[str, str]] = set()

    def tell(self, state: State) -> None:
        for key in sorted(environment.GRANTED & state.get(environment.NAME, {}).keys()):
            option = "--gpus or --gpu-ids" if key.startswith("CUDA") else "--cpus"
            self._once(environment.NAME, key, f"Remote work gets its {key} from its request. Use {option}.")
        for name, values in state.items():
            for key, data in values.items():
                if (why := encoding.why_stuck(data)) is not None:
                    self._once(name, key, f"Remote work does not get {unable(name, key, why)}")

    def _once(self, name: str, key: str, text: str) -> None:
        if (name, key) not in self._told:
            self._told.add((name, key))
            self._say(text)


def unable(name: str, key: str, why: str) -> str:
    if name.startswith(local_modules.PREFIX):
        return f"the changes to {name}, as `{key}` cannot travel: {why}. Make them where they are used."
    return f"the change to {describe(name, key)}: {why}. Make it where it is used."
