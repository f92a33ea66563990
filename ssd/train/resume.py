"""Finding where a training run starts: from scratch, from a checkpoint to resume, or from another model's weights."""

import logging
import secrets
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ssd.errors import UserError, without_secrets
from ssd.optim.optimizers import restore_state
from ssd.settings.migrations import stored_form
from ssd.settings.resolution import NOT_RESTORED
from ssd.settings.schema import CheckpointSettings, Settings
from ssd.settings.validation import flag_name
from ssd.storage.checkpoint import Checkpoint, Progress
from ssd.storage.checkpoint_reader import DamagedCheckpoint, read_checkpoint
from ssd.storage.logs import refuse_foreign_log
from ssd.storage.mirror import Mirror, RunPosition
from ssd.storage.remote import is_url
from ssd.storage.run_folder import BEST, LAST, METRICS, RunFolder, epoch_of
from ssd.train.state import TrainState

log = logging.getLogger(__name__)
# After a change in any of these, new scores can't be compared with the earlier best.
_SCORING_SETTINGS = (
    "best_metric", "best_mode", "eval_max_detections", "score_threshold", "nms_iou", "max_detections", "box_voting",
)  # fmt: skip


@dataclass(frozen=True)
class StartingPoint:
    """Where a run starts. The first rank decides it, and sends it to the others."""

    resumed: Checkpoint | None = None  # the run that is continued
    initial: Checkpoint | None = None  # the model whose weights a new run starts from
    best_file: Path | None = None  # to be copied into the run's folder as best.pt
    later_files: tuple[Path, ...] = ()  # checkpoints newer than `resumed`, which the run would overwrite
    seed: int = field(default_factory=lambda: secrets.randbelow(2**31))  # used if the settings give none


def _newest_readable(folder: RunFolder) -> Checkpoint | None:
    """Read the folder's most advanced checkpoint that is not damaged, or return None.

    That is last.pt if it can be read, and otherwise the later of best.pt and the newest readable epoch_N.pt.
    """
    names = {path.name for path in folder.checkpoints()}
    epochs = sorted(names - {LAST, BEST}, key=epoch_of, reverse=True)
    good: list[Checkpoint] = []
    for name in [name for name in (LAST, BEST, *epochs) if name in names]:
        try:
            good.append(read_checkpoint(str(folder.path / name)))
        except DamagedCheckpoint as error:
            log.warning(str(error).rpartition(". ")[0] + ". Looking for an earlier checkpoint.")
            continue
        if name != BEST:
            break
    return max(good, key=lambda checkpoint: _position_of(checkpoint).progress, default=None)


def _position_of(checkpoint: Checkpoint) -> RunPosition:
    """Return which run a checkpoint belongs to (by its labels, seed and backbone), and how far it had come."""
    run = checkpoint.content.get("run", {}).get("labels"), checkpoint.settings.get("seed")
    return RunPosition((*run, checkpoint.spec.backbone), (checkpoint.progress.epoch, checkpoint.progress.position))


def _read_position(path: Path) -> RunPosition | None:
    """Return the position of a checkpoint file, or None if it is missing or damaged."""
    with suppress(DamagedCheckpoint):
        return _position_of(read_checkpoint(str(path))) if path.exists() else None
    return None


def _checkpoint_to_resume(folder: RunFolder, mirror: Mirror | None) -> Checkpoint | None:
    """Return the checkpoint that --resume continues, after downloading the mirrored run if that is ahead."""
    found = _newest_readable(folder)
    if mirror and mirror.fetch(_read_position, _position_of(found) if found else None):
        found = _newest_readable(folder)
    if not found and folder.checkpoints():
        raise UserError(
            f"No checkpoint in {folder.path} can be read. Restore one, or name another --save to start anew."
        )
    return found


def _continue_from_other_folder(location: str) -> StartingPoint:
    """Continue from a checkpoint outside the run's folder.

    The run keeps its best result only if the matching best.pt lies beside the checkpoint, so that it can be copied.
    """
    checkpoint = read_checkpoint(location)
    with suppress(UserError):
        best = None if is_url(location) else read_checkpoint(str(Path(location).with_name(BEST)))
        if (
            best
            and _position_of(best).run == _position_of(checkpoint).run
            and best.progress.epoch - 1 == checkpoint.progress.best_epoch
        ):
            return StartingPoint(checkpoint, best_file=Path(best.source).expanduser())
    return StartingPoint(replace(checkpoint, progress=checkpoint.progress.without_best()))


def _continue_from_own_folder(location: str, folder: RunFolder) -> StartingPoint:
    """Continue from a checkpoint in the run's folder, which may be older than others there.

    The run's best result is then the best up to that checkpoint, provided that its weights still exist.
    """
    checkpoint = read_checkpoint(location)
    start = _position_of(checkpoint)
    later = []
    for path in sorted(folder.checkpoints()):
        if path.name in (LAST, BEST):
            position = _read_position(path)
            is_later = not position or position.run != start.run or position.progress > start.progress
        else:
            is_later = epoch_of(path.name) >= checkpoint.progress.epoch
        if is_later and path.resolve() != Path(location).expanduser().resolve():
            later.append(path)
    if folder.path / BEST not in later:
        return StartingPoint(checkpoint, later_files=tuple(later))
    best_file = folder.path / f"epoch_{checkpoint.progress.best_epoch}.pt"
    if best_file.exists():
        return StartingPoint(checkpoint, best_file=best_file, later_files=tuple(later))
    return StartingPoint(replace(checkpoint, progress=checkpoint.progress.without_best()), later_files=tuple(later))


def prepare_run_folder(start: StartingPoint, progress: Progress, folder: RunFolder, mirror: Mirror | None) -> None:
    """Set aside the files that this run would overwrite, and put the right best.pt in place.

    It changes the folder and its mirror, so call it only after every check that could refuse the run.
    """
    if mirror and start.resumed:
        mirror.set_aside_later_files(
            _read_position, _position_of(start.resumed), keeps_best=progress.best_value is not None
        )
    if folder.unrecorded:
        folder.set_aside(folder.unrecorded, "The folder has no record of the files that its run wrote.")
    if start.later_files:
        if (folder.path / METRICS).exists():
            folder.set_aside([folder.path / METRICS], "The run goes back in time. The whole of", copy=True)
        folder.set_aside(start.later_files, "The later checkpoints")
    best_was_reset = start.resumed and start.resumed.progress.best_value is not None and progress.best_value is None
    if best_was_reset and (folder.path / BEST).exists():
        folder.set_aside([folder.path / BEST], "New scores can't be compared with the earlier best.")
    elif start.best_file and progress.best_value is not None:
        folder.write(folder.path / BEST, start.best_file.read_bytes())
    if mirror and start.resumed:
        # Resuming from the mirror needs these two files, so upload them even if the ledger does not list them.
        for path in (folder.path / BEST, folder.path / LAST):
            position = None if folder.ledger.knows(path) else _read_position(path)
            if position and position.run == _position_of(start.resumed).run:
                folder.side_files.append(path.name)


def comparable_progress(resumed: Checkpoint, settings: Settings, validation: str) -> Progress:
    """Return a copy of the resumed run's progress, without its best result if new scores can't be compared with it.

    `validation` is the fingerprint of the validation set that decides best.pt.
    """
    now = settings.plain()
    run = resumed.content.get("run", {})
    deciding = (*_SCORING_SETTINGS, *run.get("validation_settings", ()))
    changed = [flag_name(name) for name in deciding if resumed.settings.get(name, now[name]) != now[name]]
    if run.get("validation", validation) != validation:
        changed.append("the validation data")
    if not changed or resumed.progress.best_value is None:
        return replace(resumed.progress)
    log.warning(f"The best result is counted anew, because of a change in {' and '.join(changed)}.")
    return resumed.progress.without_best()


def find_starting_point(settings: CheckpointSettings, folder: RunFolder, mirror: Mirror | None) -> StartingPoint:
    """Decide where the run starts, from --resume, --checkpoint, --load-from and what the folder holds.

    Raises a UserError if a new run would overwrite the one in the folder.
    """
    if settings.checkpoint and settings.load_from:
        raise UserError("--checkpoint continues a run and --load-from starts a new one. Give only one of them.")
    location = settings.checkpoint or ""
    in_folder = bool(location) and Path(location).expanduser().resolve().parent == folder.path.resolve()
    in_mirror = bool(settings.sync_to) and location.rpartition("/")[0] == (settings.sync_to or "").rstrip("/")
    refuse_foreign_log(folder)
    if settings.resume:
        if resumed := _checkpoint_to_resume(folder, mirror):
            if given := settings.checkpoint or settings.load_from:
                flag = "--checkpoint" if settings.checkpoint else "--load-from"
                log.warning(
                    f"{flag} {without_secrets(given)} has no effect: {folder.path} holds a run, which --resume "
                    f"continues. To start from {flag}, name another --save."
                )
            return StartingPoint(resumed)
        log.info(f"{folder.path} holds no checkpoint to resume yet.")
    elif folder.checkpoints() and not in_folder:
        raise UserError(f"{folder.path} already holds a run. Add --resume to continue it, or name another --save.")
    if mirror and not (in_folder or in_mirror):
        mirror.start_new()
    if location:
        return _continue_from_own_folder(location, folder) if in_folder else _continue_from_other_folder(location)
    return StartingPoint(initial=read_checkpoint(settings.load_from, "--load-from") if settings.load_from else None)


def check_same_run(checkpoint: Checkpoint, settings: Settings, classes: tuple[str, ...], run: dict[str, Any]) -> None:
    """Raise a UserError if a resumed run has other classes or labels, and warn of every other change.

    `run` holds this run's values for the checkpoint's `run` key.
    """
    stored = run | checkpoint.content.get("run", {})
    if checkpoint.is_ours:
        same_classes = classes == checkpoint.spec.classes
    else:
        same_classes = len(classes) == len(checkpoint.spec.classes)
    if not same_classes or stored["labels"] != run["labels"]:
        raise UserError(
            f"{checkpoint.source} was trained on other data: the {'labels' if same_classes else 'classes'} differ. "
            "Give its own --data to continue it, or start a new run from its weights with --load-from."
        )
    if stored["catalog"] != run["catalog"]:
        log.warning(
            f"The labels are the same, but image files have changed: {stored['images']:,} were usable and now "
            f"{run['images']:,} are. The run continues, but not as an unbroken one would."
        )
    if (stored["world_size"], stored["global_batch"]) != (run["world_size"], run["global_batch"]):
        log.warning(
            f"The run had {stored['world_size']} ranks and a global batch of {stored['global_batch']}; now it has "
            f"{run['world_size']} and {run['global_batch']}. It continues from the same image, and the learning rate "
            "follows the global batch."
        )
    before, now = checkpoint.settings, stored_form(settings)
    for name in before.keys() & now.keys() - (NOT_RESTORED - {"callbacks"}):
        if before[name] != now[name]:
            log.warning(f"{flag_name(name)} was {before[name]} and is now {now[name]}.")


def restore_train_state(state: TrainState, checkpoint: Checkpoint, optimizer: str) -> None:
    """Load a checkpoint's optimizer state, loss scale, count of skipped steps and EMA weights into `state`."""
    moments = checkpoint.optimizer_moments()
    if moments and checkpoint.settings.get("optimizer", "sgd") == optimizer:
        restore_state(state.optimizer, state.groups, moments)
        # The next step sets these anew, but a checkpoint may be written before it.
        for group, stored in zip(state.optimizer.param_groups, checkpoint.content["optimizer"]["param_groups"]):
            group.update({name: stored[name] for name in ("lr", "weight_decay") if name in stored})
    else:
        log.warning(f"{checkpoint.source} holds no state for --optimizer {optimizer}, which starts afresh.")
    state.skipped_steps.fill_(checkpoint.content.get("skipped_steps", 0))
    if state.scales_loss and checkpoint.content.get("scaler"):
        state.scaler.load_state_dict(checkpoint.content["scaler"])
    if state.ema and checkpoint.ema_weights:
        state.ema.network.load_weights(checkpoint.ema_weights, checkpoint.source)
