"""Overwrites a run. Nothing old goes before its replacement is whole, and then only the run's own.

The new run trains in the folder's `successor`. Moving it into place takes several steps; each can
be repeated, and `result.json` moves last, so the next command completes what an interrupt left.
"""

import shutil
from pathlib import Path

from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._runs.folder.run_folder import RunFolder
from keras_kcm._runs.uses import attacks, certificates, exporting, vote_attack

# What other commands and a user's callbacks make from a run's model, and put beside it.
_DERIVED = (*exporting.FORMATS.values(), certificates.NUMBERS, certificates.PLOT, attacks.NUMBERS)
_DERIVED += (certificates.PARTIAL, vote_attack.NUMBERS, vote_attack.PLOT, "callbacks")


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
    if new.history_file.exists():  # It moves first.
        folder.set_aside([*folder.foreign(folder.files()), *_derived(folder)], verbose)
        logs = list(folder.tensorboard_folder.glob("*"))
        stale = {*logs, folder.checkpoint_file, folder.model_file, folder.weights_file}
        theirs = folder.foreign(stale)
        folder.adopt(folder.history_file, new.history_file)  # Lists an earlier release's files.
        for file in stale.difference(theirs):
            file.unlink(missing_ok=True)
    moves = [new.history_file, new.model_file, new.weights_file, new.callbacks_folder]
    moves += [*new.tensorboard_folder.glob("*"), new.record_file, new.result_file]
    for file in filter(Path.exists, moves):
        folder.move_in(file, folder.path / file.relative_to(new.path))
    discard(folder)


def _can_resume(folder: RunFolder, identity: Json) -> bool:
    try:
        is_same = folder.begun and not folder.finished and not folder.differences(identity)
        return is_same and folder.read_checkpoint() is not None
    except UsageError:
        return False


def _derived(folder: RunFolder) -> list[Path]:
    return [folder.path / name for name in _DERIVED if (folder.path / name).exists()]
