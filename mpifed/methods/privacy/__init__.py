"""Client-level differential privacy, with a trusted server."""

from mpifed.core.catalog import Catalog
from mpifed.methods.privacy.mechanisms import AdaptiveClipping, FixedClipping

MECHANISMS: Catalog[FixedClipping] = Catalog(
    "mechanism", {"dp": FixedClipping, "dp-adaptive": AdaptiveClipping}
)
