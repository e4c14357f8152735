"""RealFM (Bornstein et al. 2023, arXiv:2310.13681): what makes a device contribute its data."""
