"""The table of several models that val has scored on one split."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ioulab.evaluation import report
from ioulab.evaluation.resampling import interval
from ioulab.evaluation.result import Validation
from ioulab.system.files import write_json
from ioulab.system.tables import format_table, signed, span

log = logging.getLogger(__name__)


def report_differences(results: list[Validation], folder: Path) -> None:
    """Log and save each model's difference from the first."""
    baseline = results[0]
    assert baseline.resampled is not None
    rows: list[Sequence[object]] = [
        ("Weights", "Loss", "Size", *report.METRIC_NAMES, "ms", "Difference", "95% over images")
    ]
    saved = []
    for result in results:
        assert result.resampled is not None
        difference = result.metrics.coco["AP"] - baseline.metrics.coco["AP"]
        bounds = interval(result.resampled - baseline.resampled)
        row: list[object] = [result.weights, result.loss, result.image_size]
        row += report.metric_values(result.metrics.overall)
        row.append(f"{sum(result.milliseconds.values()):.1f}" if result.milliseconds else None)
        row += ["-", "-"] if result is baseline else [signed(difference), span(*bounds)]
        rows.append(row)
        saved.append(result.to_dict() | {"AP_diff": difference, "AP_diff_images": bounds})
    log.info("\n%s", format_table(rows, text_columns=2))
    log.info(
        "The difference is in mAP50-95, against the first model. Its interval comes from resampling the images. "
        "The interval does not cover the training seed, which moves a small dataset's mAP50-95 by 0.01 to 0.02. "
        "To rank losses, use compare."
    )
    write_json(folder / "metrics.json", saved[0] | {"models": saved})
