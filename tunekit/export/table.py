"""A study as CSV in which no text is a formula to a spreadsheet."""

import csv
import io
import re
import unicodedata

from tunekit.core.config import Value, spell
from tunekit.core.errors import InputError
from tunekit.core.space import MAX_KNOBS
from tunekit.core.trial import Trial
from tunekit.store.study import Study

# Each row repeats the problem, so a small file could ask for a vast table.
MAX_CHARACTERS = 2**27

_PROBLEM = ("kernel", "shape", "dtype", "options", "device", "source")
_OUTCOME = (
    *("status", "reason", "best", "measured_us", "spread_us", "predicted_us"),
    *("registers", "spill_bytes", "shared_bytes", "blocks_per_sm", "limiters"),
    *("matrix_instruction", "compiled", "joules", "watts", "sustained_us"),
)
# A spreadsheet that splits on semicolons or tabs ignores our quotes, so a cell may start here.
_CELL_START = re.compile(r"(?<=[;\t\r\n])")
_FORMULA_SIGNS = "=+-@\t\r\N{MINUS SIGN}"


def render(study: Study) -> str:
    knobs = list(dict.fromkeys(name for trial in study.trials for name in trial.config))
    if len(knobs) > MAX_KNOBS:
        raise InputError(f"its configs have {len(knobs)} knobs, and the limit is {MAX_KNOBS}")
    problem = study.problem
    about = (study.kernel, problem.shape_text, problem.dtype, str(problem.options))
    shared = [_cell(text) for text in (*about, study.device.name, study.source)]

    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow([*_PROBLEM, *map(_heading, knobs), *_OUTCOME])
    for trial in study.trials:
        outcome = _outcome(study, trial)
        values = [*map(trial.config.get, knobs), *map(outcome.get, _OUTCOME)]
        writer.writerow([*shared, *map(_cell, values)])
        if table.tell() > MAX_CHARACTERS:
            raise InputError(f"its CSV is over {MAX_CHARACTERS >> 20} MiB, which is the limit")
    return table.getvalue()


def _outcome(study: Study, trial: Trial) -> dict[str, Value]:
    used, energy = trial.resources, trial.energy
    outcome: dict[str, Value] = {
        "status": trial.status,
        "reason": trial.reason,
        "best": bool(trial.time_us and study.best and trial.config == study.best.config),
        "predicted_us": trial.predicted_us,
        "registers": used.registers,
        "spill_bytes": used.spill_bytes,
        "shared_bytes": used.shared_bytes,
        "blocks_per_sm": used.blocks_per_sm,
        "limiters": " ".join(used.limiters),
        "matrix_instruction": used.matrix_instruction,
        "compiled": used.compiled,
    }
    if study.source == "measured":
        outcome.update(measured_us=trial.time_us, spread_us=trial.spread_us)
    elif trial.time_us:
        outcome.update(predicted_us=trial.time_us)
    if energy:
        outcome.update(joules=energy.joules, watts=energy.watts, sustained_us=energy.sustained_us)
    return outcome


def _heading(knob: str) -> str:
    """A plain name has no dot, so no two knobs share a heading. Spreadsheets ignore case."""
    plain = knob.isidentifier() and knob.lower() not in (*_PROBLEM, *_OUTCOME)
    return _cell(knob if plain else f"knob.{knob}")


def _cell(value: Value) -> str:
    if not isinstance(value, str):
        return "" if value is None else spell(value)
    return "".join(f"'{part}" if _is_formula(part) else part for part in _CELL_START.split(value))


def _is_formula(text: str) -> bool:
    """Looks past whatever an import may strip: blanks, quotes and what does not print."""
    for character in text:
        # Full-width signs become the plain ones.
        plain = unicodedata.normalize("NFKC", character)[0]
        if plain in _FORMULA_SIGNS:
            return True
        if plain.isprintable() and plain not in " '\"":
            break
    return False
