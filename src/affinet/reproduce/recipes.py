"""Every run that ``affinet reproduce`` knows, by name."""

from collections.abc import Callable
from functools import partial

from affinet.reproduce import ablation, centred, cvpr, iclr, invariant, leak_free
from affinet.reproduce.cost import measure_cost
from affinet.reproduce.cvpr import ROTATION_SCALE_SETS, SCALE_SETS
from affinet.reproduce.iclr import canonicalizer
from affinet.reproduce.leak_free import measure_leak
from affinet.reproduce.trial import Outcome, Trial

RECIPES: dict[str, Callable[[Trial], Outcome]] = {
    **{
        f"{data}.{method}": partial(cvpr.published_network, data=data, method=method)
        for data in (*SCALE_SETS, *ROTATION_SCALE_SETS, "mnist-to-affnist", "affnist")
        for method in ("pdes", "invarlayer", *["resnet"] * (data == "affnist"))
    },
    "rs-mnist.published-stencils": partial(
        cvpr.published_network, data="rs-mnist", method="published-stencils"
    ),
    "mnist.vanilla": partial(iclr.baseline, protocol="upright"),
    "mnist.mild": partial(iclr.baseline, protocol="mild"),
    **{
        f"{protocol}.{method}": partial(recipe, protocol=protocol)
        for protocol in iclr.GROUPS
        for method, recipe in (
            ("full", iclr.baseline),
            ("canonicalizer", canonicalizer),
            ("invarlayer", iclr.invariant_classifier),
        )
    },
    **{
        f"types.{row}": partial(iclr.typed_classifier, row=row)
        for row in ("0000", "0100", "0010", "0110", "0000-narrow")
    },
    **{run: partial(centred.centred_classifier, run=run) for run in centred.PLANS},
    **{
        f"{data}.{trunk}": partial(invariant.invariant_classifier, data=data, trunk=trunk)
        for data in invariant.PLANS
        for trunk in invariant.TRUNKS
    },
    "gl2.polar": partial(centred.polar_classifier, protocol="gl2"),
    "rs.polar": partial(centred.polar_classifier, protocol="rs"),
    "scale.centred": centred.rescaled_classifier,
    "leak-free.judged": leak_free.judged,
    "leak-free.full": leak_free.full_augmentation,
    "leak-free.shipped": leak_free.shipped,
    "leak-free.voted": partial(leak_free.shipped, judge_votes=True),
    "leak-free.advised": partial(leak_free.shipped, advised=True),
    **{
        f"ablation.{change}": partial(ablation.ablate, change=change) for change in ablation.CHANGES
    },
    "cost": measure_cost,
    "leak": measure_leak,
}
