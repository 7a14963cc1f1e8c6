"""Keeping a split's sample table up to date: which samples recur, and when to attack them."""

import dataclasses
import warnings

import keras
import numpy as np

from keras_aradals.attacks.queue import AttackQueue
from keras_aradals.backend import native
from keras_aradals.callbacks.batch_format import BatchFormat, TagType
from keras_aradals.callbacks.key_migration import KeyMigration
from keras_aradals.callbacks.ranking_pass import RankingPass, rank_samples
from keras_aradals.callbacks.ranking_schedule import can_afford_attack
from keras_aradals.callbacks.sample_table import MISSING, UNRANKED, Recurrence, SampleTable
from keras_aradals.callbacks.settings import Settings
from keras_aradals.callbacks.state import CallbackState, SplitName
from keras_aradals.data.hashing import HASH_VERSION, join_key_words
from keras_aradals.keras_internals.fit_call import FitCall
from keras_aradals.models.preprocessing import get_preprocessor
from keras_aradals.utils.progress import Progress
from keras_aradals.utils.text import print_message
from keras_aradals.utils.types import Array, Nest

# With fewer known samples the data counts as changing. Random flips leave half of them known.
_MIN_KNOWN_FRACTION = 0.6
# A first batch of this many unknown samples shows that a loaded state is from other data.
_MIN_ROWS_TO_REFUSE = 16


class Ranker:
    """Maintains the sample table of one split during one `fit()`.

    Attributes:
        skips_attack: Whether the run is too short for an attack, so that recorded margins rank.
    """

    def __init__(
        self,
        model: keras.Model,
        fit: FitCall,
        state: CallbackState,
        split: SplitName,
        batch_format: BatchFormat,
        settings: Settings,
    ) -> None:
        self._model, self._fit, self._state, self._split = model, fit, state, split
        self._format, self._settings = batch_format, settings
        self._compute_keys = native.compile_function(
            batch_format.compute_keys, native.has_accelerator()
        )
        self.skips_attack = settings.has_budget and not can_afford_attack(
            model, settings.total_epochs
        )
        self._ranking_pass: RankingPass | None = None
        self._migration: KeyMigration | None = None
        self._is_first_pass, self._has_warned = True, False
        self._seen_count = self._known_count = 0
        if self._table.hash_version != HASH_VERSION:
            if batch_format.tag_type is TagType.IDS:
                state.tables[split] = dataclasses.replace(self._table, hash_version=HASH_VERSION)
            else:
                self._migration = KeyMigration(model, self._table)
        self._call_table: SampleTable | None = None

    @property
    def _table(self) -> SampleTable:
        return self._state.tables[self._split]

    @property
    def lookup_table(self) -> SampleTable:
        """The table that holds the samples of the current call."""
        return self._call_table or self._table

    @property
    def is_migrating(self) -> bool:
        return self._migration is not None

    @property
    def _can_attack(self) -> bool:
        # By default each label of a multi-label sample is binned by its margin.
        output = self._format.output
        is_default_multilabel = self._settings.has_budget and output.task.has_independent_labels
        return not (output.task.has_positions or is_default_multilabel)

    @property
    def uses_margins(self) -> bool:
        """Whether logit margins replace the attack, because it cannot rank these samples."""
        if self._format.has_bins or self._settings.num_bins == 1:
            return False
        is_trackable = self._table.is_trackable and self._state.tables["training"].is_trackable
        return not (is_trackable and self._can_attack)

    @property
    def uses_ranking(self) -> bool:
        has_attack = self._settings.attack is not None and self._settings.num_bins > 1
        return has_attack and not (self._format.has_bins or self.uses_margins)

    @property
    def _is_ranking_due(self) -> bool:
        return self._table.ranked_after < self._state.ranking_epoch and self.uses_ranking

    @property
    def needs_batches(self) -> bool:
        is_unchecked = self._expects_known_samples and self._seen_count < _MIN_ROWS_TO_REFUSE
        return is_unchecked or self.is_migrating or (self._is_ranking_due and not self.skips_attack)

    @property
    def _expects_known_samples(self) -> bool:
        """Whether the state is from a file, and this pass must consist of its samples."""
        if self._state.path is None or not self._is_first_pass or not len(self._table.keys):
            return False
        if self._table.recurrence is Recurrence.SEEN_ONCE:
            # After one epoch, augmented training data cannot be told from other data.
            return self._split == "validation"
        return self._table.recurrence is Recurrence.RECURRING

    def inspect_batches(self, batches: list[Nest]) -> None:
        """Check, rekey or attack the samples of one call. Only their keys go to the host."""
        shards = [shard for batch in batches for shard in _split_local_shards(batch)]
        sources = map(self._format.get_key_source, shards)
        keys = [join_key_words(native.to_local_array(self._compute_keys(s))) for s in sources]
        if self._migration is not None:
            inputs = [shard[0] for shard in shards]
            self._call_table = self._migration.migrate_inputs(inputs, np.concatenate(keys))
        for shard, shard_keys in zip(shards, keys, strict=True):
            self._seen_count += len(shard_keys)
            self._known_count += np.sum(self.lookup_table.find_indices(shard_keys) != MISSING)
            is_foreign = not self._known_count and self._seen_count >= _MIN_ROWS_TO_REFUSE
            if is_foreign and self._expects_known_samples:
                raise self._state.create_other_data_error()
            if self._is_ranking_due and not self.skips_attack:
                self._ranking_pass = self._ranking_pass or self._create_ranking_pass()
                if len(shard_keys) and not self._is_changing(self._known_count / self._seen_count):
                    self._ranking_pass.add_inputs(shard[0], shard_keys)

    def _is_changing(self, known_fraction: float) -> bool:
        return len(self._table.keys) > 0 and known_fraction < _MIN_KNOWN_FRACTION

    def _create_ranking_pass(self) -> RankingPass:
        attack, reference_model = self._settings.attack, self._settings.reference_model
        assert attack is not None
        model = self._model if reference_model is None else reference_model
        output, verbose = self._format.output, self._fit.verbose
        queue = AttackQueue(
            attack,
            model,
            output.from_logits if reference_model is None else None,
            task=output.task.name,
            output=output.compiled.output_index,
            # `fit()` has already run the preprocessor of the model in training.
            raw=get_preprocessor(self._model) is None,
        )
        if self._split == "training":
            print_message(verbose, "ARAdaLS: attacking the training samples during this epoch")
            verbose = 0
        title = "\nARAdaLS: attacking the validation samples"
        return RankingPass(self._model, queue, Progress(title, self._fit.validation_size, verbose))

    def finish_pass(self, records: Array) -> Array:
        """Update the table from the `records` of a pass, and return their indices in it."""
        keys, num_bins = join_key_words(records["key"]), self._settings.num_bins
        table = self._table if self._migration is None else self._migration.build_full_table()
        has_indices = self._split == "training" and self._migration is None
        indices = records["index"] - 1 if has_indices else table.find_indices(keys)
        old_keys, ranks = table.keys, None
        if self._ranking_pass is not None:
            ranks = self._ranking_pass.finish_ranking(num_bins)
        elif self._is_ranking_due and self.skips_attack:
            ranks = rank_samples(keys, num_bins, records["margin"][:, 0])
        recurrence = self._classify_recurrence(float(np.mean(indices != MISSING)))
        if recurrence is not Recurrence.RECURRING:
            distinct = np.unique(keys)
            table = SampleTable(distinct, np.full(len(distinct), UNRANKED, np.int16))
        table = dataclasses.replace(table, recurrence=recurrence)
        if ranks is not None and table.is_trackable:
            table = table.reindex(keys)
            bins, ranked_after = ranks.get_bins(table.keys), self._state.ranking_epoch
            table = dataclasses.replace(table, bins=bins, ranked_after=ranked_after)
        self._state.tables[self._split] = table
        # The first epoch of a second `fit()` may simply have other data.
        if self._split == "training" and not (self._is_first_pass or table.is_trackable):
            self._report_untracked_samples(indices)
        self._ranking_pass = self._migration = self._call_table = None
        self._is_first_pass, self._seen_count, self._known_count = False, 0, 0
        return indices if table.keys is old_keys else table.find_indices(keys)

    def _classify_recurrence(self, known_fraction: float) -> Recurrence:
        has_many_shapes = self._ranking_pass is not None and self._ranking_pass.has_many_shapes
        if has_many_shapes or self._table.recurrence is Recurrence.VARYING_SHAPES:
            return Recurrence.VARYING_SHAPES
        if not self._is_changing(known_fraction):
            return Recurrence.RECURRING if len(self._table.keys) else Recurrence.SEEN_ONCE
        if self._expects_known_samples:
            raise self._state.create_other_data_error()
        return Recurrence.CHANGING

    def _report_untracked_samples(self, indices: Array) -> None:
        if not (self.uses_margins and self._can_attack):
            return
        is_changing = self._table.recurrence is Recurrence.CHANGING
        if is_changing and self._format.tag_type is TagType.IDS and self._fit.whole_epochs:
            raise ValueError(
                "Sample ids must be the same in every epoch. Received: "
                f"{np.sum(indices != MISSING)} known ids among {len(indices)} samples. Call "
                "`with_ids` before any random step, such as augmentation, and pass its labels on "
                "unchanged."
            )
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "The training samples differ from epoch to epoch (augmentation, varying shapes, or "
                "epochs that cover little of the data), so ARAdaLS can neither attack them nor "
                "store their predictions. Bins follow logit margins instead. For the full method, "
                "call `with_ids` before augmenting.",
                stacklevel=2,
            )


def _split_local_shards(batch: Nest) -> list[Nest]:
    """Return this process's parts of `(x, y)`, one for each replica that holds a part."""
    data = tuple(batch[:2])
    leaves = [native.get_local_shards(leaf) for leaf in keras.tree.flatten(data)]
    return [keras.tree.pack_sequence_as(data, list(shard)) for shard in zip(*leaves, strict=True)]
