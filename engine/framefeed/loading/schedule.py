"""A Loader's schedule: from its ordering options and its dataset, the batches of each epoch.

The arithmetic is in `framefeed.order`, which knows no dataset. This module tells it which frames
can be stacked together, what each frame costs under a `Budget`, and which algorithm applies.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from framefeed.base.locks import cached_property
from framefeed.base.warn import warn
from framefeed.datasets.contents import Contents, is_atomistic
from framefeed.jit.records import STACK
from framefeed.loading.budgets import candidate_fields, is_scalar, make_limit, shape_runs
from framefeed.loading.fingerprint import digest_arrays
from framefeed.loading.ordering import Measure, Ordering
from framefeed.loading.patch_regions import find_regions
from framefeed.order import ALGORITHM, BOUNDED_ALGORITHM, ENDLESS_ALGORITHM, STEADY_ALGORITHM
from framefeed.order.budget import Budget
from framefeed.order.epoch import Order, Pools, RankedEpoch
from framefeed.order.ranks import find_rank
from framefeed.order.run_labels import RunLabels, combine_labels
from framefeed.order.shuffle import Blocks
from framefeed.order.steady import Epochs
from framefeed.plan.spec import BatchSpec


class Schedule:
    """The epochs that an ordering gives a dataset. Indexing it by number gives one.

    Args:
        ordering: From `validate_ordering`, and then `choose_measures`.
        data: The dataset's contents.
        spec: It says how each field is collated.

    Attributes:
        order: What `framefeed.order` makes the epochs from.
        per_rank: Whether the order depends on the number of ranks.
    """

    def __init__(self, ordering: Ordering, data: Contents, spec: BatchSpec) -> None:
        self.ordering = ordering
        self.data = data
        self._spec = spec
        groups = _stackable_groups(data, spec)
        weights = None if ordering.weights is None else np.array(ordering.weights)
        pools = Pools.from_labels(groups, data.frame_parts, weights)
        measured = [make_limit(each, data, spec, ordering.weights) for each in ordering.measures]
        self._sizes = [sizes for _, sizes in measured]
        epoch_size = ordering.epoch_size
        if not epoch_size and ordering.algorithm == ENDLESS_ALGORITHM and _undrawn_frames(pools):
            epoch_size = len(data)  # Only an endless order carries fractions of a draw over.
        self._length_varies = _length_varies(ordering, epoch_size, groups, self._sizes)
        steady = self._length_varies and ordering.algorithm != ALGORITHM
        may_bound = ordering.algorithm in (BOUNDED_ALGORITHM, ENDLESS_ALGORITHM)
        batch_size, shuffle = ordering.batch_size, ordering.shuffle
        regions = find_regions(data, pools, shuffle.size) if isinstance(shuffle, Blocks) else None
        self.order = Order(
            pools=pools,
            batch_size=(
                batch_size if isinstance(batch_size, int) else tuple(limit for limit, _ in measured)
            ),
            shuffle=shuffle,
            seed=ordering.seed,
            drop_last=ordering.drop_last,
            epoch_size=epoch_size,
            steady=steady,
            bounded=steady and bool(measured) and not shuffle and may_bound,
            regions=regions,
        )
        self._epochs = Epochs(self.order)
        self.per_rank = isinstance(ordering.shuffle, Blocks) and ordering.shuffle.per_rank
        self._latest_ranks: dict[int, int] = {}
        """The number of the epoch that was given last, and the ranks that it was laid out for."""

    def __getitem__(self, number: int) -> RankedEpoch:
        if self.ordering.ambiguity:
            raise ValueError(self.ordering.ambiguity)
        ranks = self._ranks_now(number)
        self._latest_ranks = {number: ranks}
        return RankedEpoch(self._epochs[number], ranks)

    @property
    def algorithm(self) -> str:
        """The name of the earliest algorithm that gives this order."""
        if self.order.epoch_size:
            return ENDLESS_ALGORITHM
        if not self.order.steady:
            return ALGORITHM
        return BOUNDED_ALGORITHM if self.order.bounded else STEADY_ALGORITHM

    @cached_property
    def sizes_digests(self) -> list[str | None]:
        """A digest of the frames' sizes under each limit, or None while its field is not known."""
        return [None if self.ordering.ambiguity else digest_arrays(*runs) for runs in self._sizes]

    @cached_property
    def regions_digest(self) -> str | None:
        """A digest of the regions that `Blocks` takes patches from, or None if there are none."""
        regions = self.order.regions
        return None if regions is None else digest_arrays(*regions.tables())

    def _ranks_now(self, number: int) -> int:
        """Return the number of ranks to lay an epoch out for. Without `per_rank` it is 1."""
        ordering = self.ordering
        if ordering.resumed_epoch and ordering.resumed_epoch[0] == number:
            return ordering.resumed_epoch[1]
        return find_rank(ordering.rank, ordering.world_size)[1] if self.per_rank else 1

    def ranks_in(self, number: int) -> int:
        """Return the ranks that an epoch under way was laid out for, even if their group ended."""
        return self._latest_ranks.get(number) or self._ranks_now(number)

    def resume(self, number: int, ranks: int | None) -> None:
        """Lay out this epoch for so many ranks. With None, all epochs suit those there are."""
        resumed_epoch = None if ranks is None else (number, ranks)
        self.ordering = self.ordering._replace(resumed_epoch=resumed_epoch)

    def is_uneven(self, number: int) -> bool:
        """Return whether this epoch may have another length than the others, as older ones may."""
        if self.order.steady:
            return len(self._epochs[number]) > self._epochs.length
        return self._length_varies

    def warn_of_undrawn_frames(self) -> None:
        """Warn if this is an older order, in which frames of some shape never come."""
        if not self.order.epoch_size and (frames := _undrawn_frames(self.order.pools)):
            warn(
                f"This run goes on with the order of an older release's state, in which {frames:,} "
                "frames never come: they can be stacked only with frames of their own shape, which "
                "these weights give less than one draw. To get them, call loader.set_epoch in "
                "place of loading the state."
            )

    def alternatives(self, algorithm: object, named: object) -> Iterator["Schedule"]:
        """Yield what these options may have meant to the loader that saved a state.

        Args:
            algorithm: The state's.
            named: The field that its budget named. Either budget may have left that open.
        """
        if not isinstance(algorithm, str) or not isinstance(named, str | None):
            return
        ours, data = self.ordering.batch_size, self.data
        theirs = self.ordering._replace(algorithm=algorithm, ambiguity=None)
        if isinstance(ours, Budget):
            fields = candidate_fields(ours, data)
            for field in fields if named is None else {named}.intersection(fields):
                for by_value in [True, False] if is_scalar(data, field) else [False]:
                    measures = (Measure(ours.n, field, by_value),)
                    ordering = theirs._replace(batch_size=Budget(ours.n, named), measures=measures)
                    yield Schedule(ordering, data, self._spec)
        elif isinstance(ours, int) and named in data.columns and is_scalar(data, named):
            # Earlier releases counted a scalar as one row, so a budget on it was a batch size.
            measures = (Measure(ours, named),)
            ordering = theirs._replace(batch_size=Budget(ours, named), measures=measures)
            yield Schedule(ordering, data, self._spec)
        elif algorithm != self.algorithm:
            yield Schedule(theirs, data, self._spec)


def _undrawn_frames(pools: Pools) -> int:
    """Return the frames of the groups that have some weight, but too little for one whole draw."""
    if pools.weights is None or not len(pools.sizes):
        return 0
    is_left_out = (pools.draws_by_group == 0).repeat(np.diff(pools.first_of_group))
    return int(pools.sizes[is_left_out & (pools.weights > 0)].sum())


def _length_varies(
    ordering: Ordering, epoch_size: int | None, groups: RunLabels, sizes: Sequence[RunLabels]
) -> bool:
    """Return whether epochs would differ in their number of batches, if they were left alone."""
    is_weighted = ordering.weights is not None
    draws_vary = epoch_size is not None and (is_weighted or epoch_size % groups.starts[-1] > 0)
    if draws_vary and groups.ids.any():  # The groups' shares of an epoch vary.
        return bool(sizes) or not ordering.drop_last  # With that, they draw whole batches.
    order_varies = bool(ordering.shuffle) or is_weighted or draws_vary
    return order_varies and any(_sizes_differ_in_a_group(groups, each) for each in sizes)


def _stackable_groups(data: Contents, spec: BatchSpec) -> RunLabels:
    """Return each frame's group, where only frames of one group may share a batch.

    Atomistic frames are grouped by the shapes of their stacked fields. Other data is one group, in
    which frames that differ are an error when their batch is loaded.
    """
    labels = [RunLabels.from_lengths([len(data)])]
    if is_atomistic(data.columns):
        stacked = (c for name, c in data.columns.items() if spec.modes[name] == STACK)
        labels += [shape_runs(column) for column in stacked if len(column.shapes) > 1]
    return combine_labels(labels)


def _sizes_differ_in_a_group(groups: RunLabels, sizes: RunLabels) -> bool:
    """Return whether some group has frames of several sizes."""
    if len(sizes.ids) <= 1:
        return False
    if not groups.ids.any():  # There is only one group.
        return True
    return bool(combine_labels([groups, sizes]).ids.max() > groups.ids.max())
