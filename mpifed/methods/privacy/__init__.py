"""Client-level differential privacy, with a trusted server."""

from mpifed.core.catalog import Catalog
from mpifed.core.specs import Spec
from mpifed.methods.privacy.mechanisms import AdaptiveClipping, FixedClipping

MECHANISMS: Catalog[FixedClipping] = Catalog(
    "mechanism", {"dp": FixedClipping, "dp-adaptive": AdaptiveClipping}
)


def is_simulated(privacy: Spec) -> bool:
    """Whether its noise follows from the seed, so that anyone could take it off again."""
    return not MECHANISMS.make(privacy).secure_rng
