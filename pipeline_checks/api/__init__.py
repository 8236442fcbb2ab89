"""Every public name."""

from pipeline_checks.api.auditing import assert_healthy, audit
from pipeline_checks.api.contents import assert_aligned, assert_batch_spec, assert_on_device
from pipeline_checks.api.counts import (
    assert_batch_count,
    assert_batch_size,
    assert_epoch_coverage,
    assert_no_out_of_range,
)
from pipeline_checks.api.models import assert_loss_decreases, assert_same_outputs
from pipeline_checks.api.randomness import (
    assert_augmentation_varies,
    assert_shuffle_differs_per_epoch,
    assert_stable,
    assert_well_shuffled,
)
from pipeline_checks.api.reading import record
from pipeline_checks.api.resuming import assert_resumable
from pipeline_checks.api.several import (
    assert_disjoint,
    assert_reproducible,
    assert_same_data,
    assert_same_preprocessing,
    assert_shards_partition,
)
from pipeline_checks.api.watching import watch
from pipeline_checks.checks.spec import Spec
from pipeline_checks.core.findings import Finding, PipelineAssertionError, Unchecked
from pipeline_checks.loaders.session import from_session
from pipeline_checks.recording.recording import Recording
from pipeline_checks.report.result import Report
from pipeline_checks.timing.comparing import compare
from pipeline_checks.timing.graphs import assert_no_graph_growth
from pipeline_checks.timing.memory import assert_memory_bounded
from pipeline_checks.timing.profiling import profile
from pipeline_checks.timing.results import Comparison, InconclusiveWarning, Timing
from pipeline_checks.timing.stages.result import Profile
from pipeline_checks.timing.waiting import assert_not_input_bound

__all__ = [
    "Comparison",
    "Finding",
    "InconclusiveWarning",
    "PipelineAssertionError",
    "Profile",
    "Recording",
    "Report",
    "Spec",
    "Timing",
    "Unchecked",
    "assert_aligned",
    "assert_augmentation_varies",
    "assert_batch_count",
    "assert_batch_size",
    "assert_batch_spec",
    "assert_disjoint",
    "assert_epoch_coverage",
    "assert_healthy",
    "assert_loss_decreases",
    "assert_memory_bounded",
    "assert_no_graph_growth",
    "assert_no_out_of_range",
    "assert_not_input_bound",
    "assert_on_device",
    "assert_reproducible",
    "assert_resumable",
    "assert_same_data",
    "assert_same_outputs",
    "assert_same_preprocessing",
    "assert_shards_partition",
    "assert_shuffle_differs_per_epoch",
    "assert_stable",
    "assert_well_shuffled",
    "audit",
    "compare",
    "from_session",
    "profile",
    "record",
    "watch",
]
