"""Decide whether a sweep has a winner, and which setting to print a config for."""

from dataclasses import dataclass

from foredraft.cli.sweep.report import SweepReport
from foredraft.cli.sweep.settings import PLAIN, Setting
from foredraft.cli.sweep.uncertainty import Measured

STANDING_HEADINGS = ("setting", "mean speed-up", "standing")


@dataclass(frozen=True)
class SweepVerdict:
    """What a sweep has shown."""

    speed_ups: dict[Setting, Measured]  # each setting's geometric mean
    ruled_out: set[Setting]
    contenders: list[Setting]  # the highest mean first, and then those that were not shown to be slower
    chosen: Setting  # for the config
    reason: str  # the sentences that say what was shown, and by what rule `chosen` was picked

    @property
    def winner(self) -> Setting | None:
        """The setting that was shown to be faster than every other, if there is one."""
        return self.contenders[0] if len(self.contenders) == 1 else None

    def standing(self, setting: Setting) -> str:
        """Say in a word or two how a setting has fared."""
        if setting in self.ruled_out:
            return "ruled out"
        if setting == self.winner:
            return "fastest"
        return "may be fastest" if setting in self.contenders else "slower"

    def table(self) -> list[tuple[object, ...]]:
        """Return a row for each setting, with the columns of `STANDING_HEADINGS`."""
        return [
            (setting, "1.00x" if setting == PLAIN else speed_up.describe(2, "x"), self.standing(setting))
            for setting, speed_up in self.speed_ups.items()
        ]

    def as_json(self) -> dict[str, object]:
        """Return the keys of `--json` that hold the verdict. Its own speed-up is the chosen setting's."""
        settings = [
            {"setting": str(setting), **self._speed_up_keys(setting), "standing": self.standing(setting)}
            for setting in self.speed_ups
        ]
        return {
            **self._speed_up_keys(self.chosen),
            "winner": str(self.winner) if self.winner else None,
            "chosen": str(self.chosen),
            "verdict": self.reason,
            "settings": settings,
        }

    def _speed_up_keys(self, setting: Setting) -> dict[str, object]:
        speed_up = self.speed_ups[setting]
        return {"speed_up": speed_up.value, "speed_up_low": speed_up.low, "speed_up_high": speed_up.high}


def judge(report: SweepReport) -> SweepVerdict:
    """Compare the setting that has the highest mean with each other one, and say what that shows."""
    leader, _ = report.best()
    speed_ups = {setting: report.mean_ratio(setting, PLAIN) for setting in report.settings}
    others = [setting for setting in report.settings if setting not in (leader, *report.ruled_out)]
    leads = {setting: report.mean_ratio(leader, setting) for setting in others}
    rivals = [setting for setting, lead in leads.items() if lead.low is None or lead.low <= 1]
    rivals.sort(key=lambda setting: leads[setting].value)

    plain_may_be_as_fast = PLAIN in rivals and leads[PLAIN].margin is not None
    chosen = PLAIN if plain_may_be_as_fast else leader
    average = f"{speed_ups[leader].describe(2, 'x')} on average"
    if not others:
        reason = f"Only {leader} is left, since every other setting is ruled out."
    elif not rivals:
        reason = "The fastest is plain decoding."
        if leader != PLAIN:
            reason = f"The fastest is {leader}, at {average}."
    elif chosen == PLAIN:
        rule = "since no speculation was shown to be faster"
        reason = f"{_why_no_winner(leader, rivals, leads)} The config is for plain decoding, {rule}."
    else:
        rule = f"since its measured speed-up is the highest, at {average}"
        reason = f"{_why_no_winner(leader, rivals, leads)} The config is for {leader}, {rule}."
    return SweepVerdict(speed_ups, report.ruled_out, [leader, *rivals], chosen, reason)


def _why_no_winner(leader: Setting, rivals: list[Setting], leads: dict[Setting, Measured]) -> str:
    names = " or ".join(map(str, rivals))
    finding = f"There is no winner: {leader} cannot be told apart from {names}."
    if any(leads[rival].margin is None for rival in rivals):
        return (
            f"{finding} The uncertainty is unknown, because a measurement is an earlier release's or has too "
            "few requests. Use another --output, and --requests of three times the concurrency or more."
        )
    return f"{finding} More prompts, more --requests or a quieter machine may separate them."
