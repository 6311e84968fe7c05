"""A profile in tables and sentences: the functions that changed most, then the instructions of the first."""

from collections.abc import Iterator
from pathlib import PurePath

from pagelab.base.units import format_seconds
from pagelab.lab import CountedSuspect, Instruction, Profile, Result, Run, Suspect
from pagelab.report.tables.table import Styled, Table

SKID = "A slow instruction's time is often counted for the next one, so also read the line above."

_FUNCTIONS_SHOWN = 8
_LEAST_EXPLAINED_SHARE = 0.5


def profile_tables(run: Run, names: dict[str, str]) -> list[Table]:
    """Return the tables of all profiles. `names` maps each variant's label to its short name."""
    tables = []
    for result in run.results:
        if result.profile:
            tables.append(_functions_table(result, result.profile, names))
            tables += [_instructions_table(result, each, names) for each in prime_suspects(result)]
    return tables


def leading_suspects(result: Result) -> list[Suspect]:
    """Return the functions that changed most in either direction, with the largest growth first."""
    largest = sorted(result.suspects, key=lambda suspect: -abs(suspect.change_seconds))[:_FUNCTIONS_SHOWN]
    return [suspect for suspect in result.suspects if suspect in largest]


def prime_suspects(result: Result) -> list[Suspect]:
    """Return the functions to disassemble: the top one that moved with the time, and other clear ones."""
    direction = result.change_percent
    if result.quantity != "time" or result.tone not in ("slower", "faster"):  # Then the profile decides.
        direction = max((each.change_seconds for each in result.suspects), key=abs, default=0)
    in_order = result.suspects if direction > 0 else result.suspects[::-1]
    alike = [each for each in in_order if each.change_seconds * direction > 0]
    clear = [*alike[:1], *filter(is_clear, alike[1:])]
    return [each for each in clear if each.baseline_instructions or each.variant_instructions]


def is_clear(suspect: Suspect) -> bool:
    return abs(suspect.change_seconds) > suspect.noise_seconds


def function_name(suspect: Suspect | CountedSuspect) -> str:
    is_plain = suspect.module == "postgres" or suspect.function == f"[{suspect.module}]"
    return suspect.function if is_plain else f"{suspect.function} ({suspect.module})"


def signed_seconds(seconds: float) -> str:
    return f"{'-' if seconds < 0 else '+'}{format_seconds(abs(seconds))}"


def sampled_time(seconds: float) -> str:
    return format_seconds(seconds) if seconds else "-"


def place_of(instruction: Instruction) -> str:
    """Return a place such as `bufpage.h:240, in PageGetItem`, or "" without debug data."""
    inlined = f", in {instruction.inlined_from}" if instruction.inlined_from else ""
    return f"{PurePath(instruction.file).name}:{instruction.line}{inlined}" if instruction.file else ""


def cpu_summary(result: Result, profile: Profile, names: dict[str, str]) -> str:
    return (
        f"CPU time per {profile.per}, over {profile.passes} passes: "
        f"{format_seconds(profile.baseline_seconds)} on {names[result.baseline]}, "
        f"{format_seconds(profile.variant_seconds)} on {names[result.variant]}."
    )


def findings(result: Result, profile: Profile, names: dict[str, str]) -> Iterator[str]:
    """Yield the notes under the ranking: added divisions, and time that perf cannot explain."""
    for suspect in result.suspects:
        for division in suspect.divisions:
            sides = names[result.variant], names[result.baseline]
            has, lacks = sides if division.side == "variant" else sides[::-1]
            found = division.instruction
            cost = f"takes {format_seconds(found.seconds)}" if found.seconds else "was never sampled"
            source = found.source.strip("{}")  # The compiler may have moved it up to a function's brace.
            yield (
                f"In {suspect.function}, {has} has a division that {lacks} lacks. It {cost}: {found.text} at "
                f"{place_of(found) or found.address}{f': {source}' if source else '.'}"
            )
    timed_change = result.on_variant.value - result.on_baseline.value
    if result.measure == "time" and result.verdict in ("slower", "faster"):
        cpu_change = profile.variant_seconds - profile.baseline_seconds
        most_explained = (cpu_change if timed_change > 0 else -cpu_change) + profile.noise_seconds
        if most_explained < _LEAST_EXPLAINED_SHARE * abs(timed_change):
            yield (
                f"The time changed by {signed_seconds(timed_change)}, but the server's CPU time by "
                f"{signed_seconds(cpu_change)}. The rest may be waiting (for I/O, a lock, a sleep or the "
                "client), which perf does not see."
            )
    if not any(map(is_clear, result.suspects)):
        yield "No function changed by more than its noise."


def _functions_table(result: Result, profile: Profile, names: dict[str, str]) -> Table:
    rows: list[list[str | Styled]] = [
        [
            Styled(function_name(suspect), "bold" if is_clear(suspect) else ""),
            sampled_time(suspect.baseline_seconds),
            sampled_time(suspect.variant_seconds),
            signed_seconds(suspect.change_seconds),
            format_seconds(suspect.noise_seconds),
        ]
        for suspect in leading_suspects(result)
    ]
    columns = ["function", names[result.baseline], names[result.variant], "change", "noise"]
    title = f"Profile of {result.full_label}\n{cpu_summary(result, profile, names)}"
    notes = [*findings(result, profile, names), *(f"Note: {warning}" for warning in profile.warnings)]
    return Table(columns, rows, columns[1:], title, notes)


def _instructions_table(result: Result, suspect: Suspect, names: dict[str, str]) -> Table:
    """List the function's hottest instructions on the side where it takes longer."""
    has_grown = suspect.change_seconds > 0
    rows, previous = [], ""
    for instruction in suspect.variant_instructions if has_grown else suspect.baseline_instructions:
        source = f"{place_of(instruction)}  {instruction.source}".strip()
        offset = "+" + instruction.address.rpartition("+")[2]
        rows.append(
            [
                sampled_time(instruction.seconds),
                offset,
                instruction.text,
                source if source != previous else "",
            ]
        )
        previous = source
    side = names[result.variant if has_grown else result.baseline]
    title = f"Hottest instructions of {suspect.function} on {side}"
    is_last = suspect is prime_suspects(result)[-1]
    return Table(
        ["time", "offset", "instruction", "source"], rows, ["time"], title, [SKID] if is_last else []
    )
