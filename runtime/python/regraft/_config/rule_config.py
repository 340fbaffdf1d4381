"""A model's rule sets, loaded for each kind of step that it takes."""

import dataclasses
from collections.abc import Mapping

from regraft._config.rules import ALWAYS_APPLIED, load_rules
from regraft._engine import Conditions, GlobalMemoryStats, Profile, Rules
from regraft._support.errors import Error

BUDGET = "memory_budget"
Options = tuple[tuple[str, object], ...]


@dataclasses.dataclass(frozen=True)
class PlanKey:
    """All that a plan depends on, beside its graph. It is the same on all ranks."""

    config: "RuleConfig"
    accumulation: str | None = None
    """The option of the no_sync set, if that takes part."""
    stats: tuple[int, int, float] | None = None
    """Without one, the plan spends no memory on speed."""
    effort: float | None = None
    """For sets that save memory. With neither, the plan is cautious, as under min."""
    options: Options = ()
    """Those that the call's own batch decides."""

    def __str__(self) -> str:
        spending = "to spend spare memory" if self.stats else "for the least memory"
        aim = f"with the effort {self.effort:.3g}" if self.effort else spending
        return aim + f", to {self.accumulation} gradients" * bool(self.accumulation)

    def rules(self) -> Rules:
        is_cautious = self.stats is None and self.effort is None
        return self.config.rules(self.accumulation, is_cautious, self.options)

    def conditions(self, sizes: Mapping[str, int] | None = None) -> Conditions:
        """A size that only the data tells counts as 1 in an estimate."""
        stats = None if self.stats is None else GlobalMemoryStats(*self.stats)
        other_sizes = None if sizes is None else 1
        return Conditions(
            self.config.profile, stats, dict(sizes or {}), other_sizes, self.effort or 0
        )


class RuleConfig:
    def __init__(
        self, sets: list[str], options: Mapping[str, object], profile: Profile | None = None
    ) -> None:
        """The options override the profile's."""
        self._sets, self._options = sets, dict(options)
        self.profile = profile or Profile()
        self.given = self._load(sets, {})
        if "accumulation" in self.given.options():
            raise Error(
                "the set no_sync is not for a model's rules: use `with regraft.no_sync(model)`"
            )
        self.budget = self.given.options().get(BUDGET, "min")
        """A number of bytes, "auto", or "min", which also stands for sets that have no budget."""
        self._loaded: dict[tuple[str | None, bool, Options], Rules] = {}

    def amended(self, options: Mapping[str, object], profile: Profile) -> "RuleConfig":
        """With another profile, and these options where none are given."""
        return RuleConfig(self._sets, {**options, **self._options}, profile)

    def beside(self, taken: int) -> "RuleConfig":
        """For a device of which that many more bytes are another model's."""
        left = max(self.given.options()["device_memory"] - taken, 1)
        return RuleConfig(self._sets, {**self._options, "device_memory": left}, self.profile)

    def chosen_sets(self) -> list[str]:
        return [name for name in self._sets if name not in ALWAYS_APPLIED]

    def budget_bytes(self) -> int | None:
        if self.budget != "auto":
            return None if self.budget == "min" else int(self.budget)
        options = self.given.options()
        return int(options.get("memory_fraction", 1) * options["device_memory"]) or None

    def rules(self, accumulation: str | None, cautious: bool, own: Options = ()) -> Rules:
        if accumulation is None and not own and (self.budget == "min" or not cautious):
            return self.given
        if (key := (accumulation, cautious, own)) not in self._loaded:
            sets = self._sets if accumulation is None else [*self._sets, "no_sync"]
            options = dict(own) | ({BUDGET: "min"} if cautious and self.budget != "min" else {})
            options |= {} if accumulation is None else {"accumulation": accumulation}
            self._loaded[key] = self._load(sets, options)
        return self._loaded[key]

    def _load(self, sets: list[str], overrides: Mapping[str, object]) -> Rules:
        return load_rules(sets, {**self.profile.hardware, **self._options, **overrides})
