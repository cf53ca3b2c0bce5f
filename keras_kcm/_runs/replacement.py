"""Overwrites a run. Nothing old goes before its replacement is whole, and then only the run's own.

The new run trains in the folder's `successor`. Moving it into place takes several steps; each can
be repeated, and `result.json` moves last, so the next command completes what an interrupt left.
"""

import itertools
import shutil
from pathlib import Path

from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._core.progress import say
from keras_kcm._runs import attacks, certificates, exporting, tensorboard, vote_attack
from keras_kcm._runs.run_folder import RunFolder

# What other commands make from a run's model, and put beside it.
_DERIVED = (*exporting.FORMATS.values(), certificates.NUMBERS, certificates.PLOT, attacks.NUMBERS)
_DERIVED += (certificates.PARTIAL, vote_attack.NUMBERS, vote_attack.PLOT)


def workplace(folder: RunFolder, identity: Json) -> tuple[RunFolder, bool]:
    """Where an overwriting run trains, and whether it continues what is there."""
    if _can_resume(folder.successor, identity):
        return folder.successor, True
    if _can_resume(folder, identity):
        return folder, True
    is_free = not folder.files() and not _derived(folder)
    return folder if is_free else folder.successor, False


def discard(folder: RunFolder) -> None:
    """Removes an unfinished replacement. Its checkpoint goes before the record that explains it."""
    folder.successor.checkpoint_file.unlink(missing_ok=True)
    if folder.successor.path.exists():
        shutil.rmtree(folder.successor.path)


def complete(folder: RunFolder, verbose: bool) -> None:
    """Puts the finished successor in the old run's place."""
    new = folder.successor
    if new.model_file.exists():
        _clear(folder, verbose)
    moves = [new.model_file, *new.tensorboard_folder.glob("*"), new.history_file, new.record_file]
    for file in filter(Path.exists, (*moves, new.result_file)):
        target = folder.path / file.relative_to(new.path)
        target.parent.mkdir(exist_ok=True)
        file.replace(target)
    discard(folder)


def _can_resume(folder: RunFolder, identity: Json) -> bool:
    try:
        is_same = folder.begun and not folder.finished and not folder.differences(identity)
        return is_same and folder.read_checkpoint() is not None
    except UsageError:
        return False


def _derived(folder: RunFolder) -> list[Path]:
    return [folder.path / name for name in _DERIVED if (folder.path / name).exists()]


def _clear(folder: RunFolder, verbose: bool) -> None:
    """Deletes the old run's checkpoint and logs, and sets aside what that run did not write."""
    try:
        folder.record()
    except UsageError:
        set_aside(folder, [*folder.files(), *_derived(folder)], verbose)
        return
    set_aside(folder, [*folder.doubtful_files(), *_derived(folder)], verbose)
    if folder.history_file.exists():
        for file in tensorboard.logs_of(folder.tensorboard_folder, folder.history()):
            file.unlink()
    folder.checkpoint_file.unlink(missing_ok=True)


def set_aside(folder: RunFolder, paths: list[Path], verbose: bool) -> None:
    """Moves `paths` to a new subfolder, `earlier-N`."""
    if not paths:
        return
    places = (folder.path / f"earlier-{number}" for number in itertools.count(1))
    place = next(itertools.filterfalse(Path.exists, places))
    place.mkdir()
    for path in paths:
        path.rename(place / path.name)
    say(f"Moved {', '.join(path.name for path in paths)} to {place}.", verbose)
